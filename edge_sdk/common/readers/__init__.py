"""Turn files, logs and mappings into flows."""
