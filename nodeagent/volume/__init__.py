"""What supervisors share on disk."""
