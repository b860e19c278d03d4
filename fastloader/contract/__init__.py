"""What the loader and its readers agree on. Neither knows more of the other."""
