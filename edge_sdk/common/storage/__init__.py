"""Databases and files that survive a crash."""
