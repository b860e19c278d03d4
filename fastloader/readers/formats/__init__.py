"""A module for each file format, which turns its metadata into a chunk map or into shards."""
