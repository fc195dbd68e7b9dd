"""Captions to score, from result files and from git or DVC revisions."""
