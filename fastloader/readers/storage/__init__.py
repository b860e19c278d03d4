"""Bytes: local, behind a network, or staged on a local disk; and the cache of decoded ones."""
