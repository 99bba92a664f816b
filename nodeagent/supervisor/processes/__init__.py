"""The supervisor's side of the launcher, which starts every other process."""
