"""Serve the API and the console from a process of their own, beside the service."""
