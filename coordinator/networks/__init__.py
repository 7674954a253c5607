"""The networks that a fleet can train. Importing anything from here loads torch."""
