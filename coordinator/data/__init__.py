"""The coordinator's own rows: reading, splitting and fitting the encoder."""
