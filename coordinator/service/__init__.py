"""A fleet's life: founding it, serving it, training runs, backups and restores."""
