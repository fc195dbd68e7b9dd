"""The training loop and its three objectives: tag, cross-entropy and self-critical."""
