"""Open files that belong to one worker each."""
