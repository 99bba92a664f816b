"""The supervisor's outside: start-up and shutdown, the gRPC services, and metrics."""
