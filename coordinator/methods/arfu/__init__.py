"""ARFU-IDS: a device computes the forget gradient, and the coordinator steers and checks it.

`docs/arfu.md` gives each departure from the paper with its reason.
"""
