"""spaCy tokenization and tagging, the word and concept vocabularies, and the encoded corpus."""
