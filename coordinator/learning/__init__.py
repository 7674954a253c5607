"""Training: the base, federated rounds and releases."""
