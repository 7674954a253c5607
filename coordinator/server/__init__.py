"""The HTTP API and the console, served by a process of their own beside the service."""
