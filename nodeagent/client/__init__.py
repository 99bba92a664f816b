"""The Python client. `Client` and `AsyncClient` are thin, and share all that does no I/O."""
