"""N-gram statistics and significance tests."""
