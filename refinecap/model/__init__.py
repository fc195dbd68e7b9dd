"""The model in plain PyTorch, and its file. `refinecap.engine` makes it fast."""
