"""The coordinator's side of the protocol: who belongs to the fleet, and how they are reached."""
