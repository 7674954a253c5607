"""Rescind on a gateway: train with the fleet, detect, withdraw, verify receipts. No torch."""

from edge_sdk.detection import Detection
from edge_sdk.device import Device
from edge_sdk.verification import Verification, verify
from protocol.errors import RescindError, VerificationError

__all__ = ["Detection", "Device", "RescindError", "Verification", "VerificationError", "verify"]
