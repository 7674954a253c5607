"""What a device and the coordinator both use. The coordinator imports nothing else from the SDK."""
