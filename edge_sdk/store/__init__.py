"""A device's folder, and the ways in which rows enter and leave it."""
