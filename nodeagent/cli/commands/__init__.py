"""Each module here holds a few related commands. `_MODULES` in `cli` says which."""
