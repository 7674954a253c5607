"""Run and train a model without torch."""
