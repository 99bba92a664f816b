"""This backend runs a sandbox on the node's own kernel, with bubblewrap."""
