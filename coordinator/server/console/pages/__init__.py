"""A module for each part of the console. Each function answers one route."""
