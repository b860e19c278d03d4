"""Unchanged code that fastloader recognises, and gives the exact result of by a faster way."""
