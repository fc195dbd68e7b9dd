"""Inference on new images from a self-contained model file."""
