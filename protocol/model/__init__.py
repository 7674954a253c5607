"""A released model and its parts, as both sides read them."""
