"""Annotation file readers, and detection of the format."""
