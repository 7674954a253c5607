"""A deletion request's way from intake to receipt."""
