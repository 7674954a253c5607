"""Messages and steps, and the sealed packets in which they travel."""
