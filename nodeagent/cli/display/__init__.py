"""These modules print things for people to read: tables, nodes, patches and conversations."""
