"""Caption metrics that match pycocoevalcap, significance tests and diagnostics."""
