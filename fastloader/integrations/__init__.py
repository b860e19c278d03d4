"""Lightning and Keras. Each module imports its framework, so none is imported here."""
