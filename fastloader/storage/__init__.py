"""Bytes from behind a network: requests, retries, and staging on a local disk."""
