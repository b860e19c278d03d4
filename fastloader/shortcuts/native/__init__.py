"""Gives the native lane its source, for the shortcuts that can describe a dataset to C++."""
