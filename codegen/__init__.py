"""The generators that `./dev generate` runs after protoc. They are not part of any install."""
