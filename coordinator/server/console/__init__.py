"""The console: pages that are rendered on the server, from the report's parts."""
