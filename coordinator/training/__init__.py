"""What algorithms work with, federated averaging, and the release of a model."""
