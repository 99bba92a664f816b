"""This package wraps the kernel interfaces that more than one of nodeagent's processes uses."""
