"""Starting, keeping and stopping workers, and the loop that each runs."""
