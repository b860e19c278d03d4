"""One pass over the data: its order, its prefetch, and how far it has got."""
