"""Finds what a dataset holds, without running any of its code."""
