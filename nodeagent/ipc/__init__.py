"""This package has the messages between nodeagent's own processes. None of them is public."""
