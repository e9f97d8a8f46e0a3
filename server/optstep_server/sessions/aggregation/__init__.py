"""How pushes become steps."""
