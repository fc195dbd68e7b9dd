"""Diagnostics that supplement the metrics: caption statistics, concept precision and CHAIR."""
