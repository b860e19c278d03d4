"""Reads a batch's files ahead on a slow drive, for datasets that Python loads."""
