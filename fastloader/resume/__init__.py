"""Saves where a pass stands as a checkpoint, and has a later pass go on from there."""
