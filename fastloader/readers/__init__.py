"""Reads arrays and records: storage, then formats, then sampling and datasets."""
