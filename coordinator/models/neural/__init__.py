"""Networks, trained by federated averaging. Only `family` and `base` import without torch."""
