"""The unlearning methods, by name."""

from coordinator.methods.arfu.method import ARFU
from coordinator.methods.discard import DISCARD
from coordinator.methods.feddam import FEDDAM
from coordinator.methods.retrain import RETRAIN
from coordinator.methods.subtract import SUBTRACT

METHODS = {method.name: method for method in (DISCARD, ARFU, SUBTRACT, FEDDAM, RETRAIN)}
