"""Rescind for the operator: train a fleet's detector, and take data back out of it."""

from coordinator.api import Coordinator
from coordinator.unlearning.custom import Workbench
from protocol.errors import RescindError

__all__ = ["Coordinator", "RescindError", "Workbench"]
