"""Chunk-aware order, and reading ahead for it."""
