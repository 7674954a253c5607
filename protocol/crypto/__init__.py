"""Keys, certificates, signed envelopes and Merkle trees."""
