"""The loader and its readers agree on these, and neither knows more of the other."""
