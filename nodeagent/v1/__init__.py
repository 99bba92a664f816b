"""`./dev generate` makes this package from proto/."""
