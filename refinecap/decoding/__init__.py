"""Beam search and sampling over the model's KV-cached decoding step."""
