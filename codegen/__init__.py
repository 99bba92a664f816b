"""`./dev generate` runs these generators after protoc. They are not part of any install."""
