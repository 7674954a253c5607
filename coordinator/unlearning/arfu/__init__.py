"""ARFU-IDS: a device computes the forget gradient, and the coordinator steers and checks it."""
