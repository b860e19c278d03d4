"""Fetches bytes that are local, remote or staged on a disk, and caches decoded ones."""
