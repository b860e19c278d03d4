"""Where a loader's time goes, and what to do about it."""
