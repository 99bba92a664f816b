"""Pure decisions about egress. Nothing here opens a socket, looks up a name or reads a file."""
