"""`sites`: every model on real sites."""
