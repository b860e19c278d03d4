"""Implements a loader's `cache=`, which loads once what is the same in every epoch.

The outermost result that can be kept is: a whole sample, else the fixed beginning of a Compose,
else what a loading call gives. While one is being made, nothing inside it is kept.
"""
