"""Arrays, datasets, samplers and the cache."""
