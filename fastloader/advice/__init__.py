"""What would make a loader faster, from what its dataset is and what was measured."""
