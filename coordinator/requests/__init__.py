"""A deletion request's way from intake to receipt. Start with `pipeline`."""
