"""This package is `nodeagent gateway`, an HTTP server that is an ordinary client of the nodes."""
