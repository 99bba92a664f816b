"""Thin wrappers of the kernel interfaces that more than one of the three processes uses."""
