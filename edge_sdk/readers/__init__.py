"""Read flows from files."""
