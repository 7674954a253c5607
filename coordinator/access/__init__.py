"""Who may use the fleet over HTTP, and who has changed what."""
