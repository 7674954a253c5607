"""The HTTP API: one table of operations, the server's routes, and a client for them."""
