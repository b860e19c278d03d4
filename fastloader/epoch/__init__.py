"""One pass over the data: its lane, its prefetch, and what a loader keeps for the next."""
