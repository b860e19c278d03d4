"""All that knows a framework, and `patch()`. A framework is imported only by its own module."""
