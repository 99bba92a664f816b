"""All of a node's sandboxes: admission, the warm pool and retention."""
