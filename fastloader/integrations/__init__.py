"""Holds `patch()` and all that knows a framework. Only a framework's own module imports it."""
