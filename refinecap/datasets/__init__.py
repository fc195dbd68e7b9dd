"""Dataset loading, validation and splitting, and the resulting manifest."""
