"""Who may use the broker: the fleet's certificates, and the files that the broker reads."""
