"""Delimited text: its header, its rows and its cells."""
