"""Generated from proto/ by `./dev generate`."""
