"""Defines arrays and datasets over files, and the operations on their samples."""
