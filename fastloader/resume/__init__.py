"""Where a pass stands, as a checkpoint, and how a later pass goes on from there."""
