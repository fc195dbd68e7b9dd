"""Tokenizers for scoring, and their selection by script and language."""
