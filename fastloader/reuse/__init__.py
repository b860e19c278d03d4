"""Decides whether kept workers would give what fresh ones give. docs/reuse.md has the rule."""
