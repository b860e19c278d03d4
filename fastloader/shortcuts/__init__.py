"""Recognises code that the user has not changed, and gives its exact result by a faster way."""
