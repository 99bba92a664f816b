"""The supervisor: the process that serves the API and decides everything."""
