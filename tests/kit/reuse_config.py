"""A user's configuration module, for the tests of reuse."""

scale = 1
