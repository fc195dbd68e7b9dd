"""Importers for other projects' feature files."""
