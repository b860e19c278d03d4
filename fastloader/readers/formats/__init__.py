"""Each module here turns one format's metadata into a chunk map or into shards."""
