"""Orders samples by their chunks, and reads ahead for that order."""
