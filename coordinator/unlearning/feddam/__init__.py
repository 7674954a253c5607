"""FedDAM: devices train a small auxiliary head to overwrite data; the rest stays frozen."""
