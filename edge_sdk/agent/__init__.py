"""The device's side of the protocol: joining, reporting, and the steps that it is asked to run."""
