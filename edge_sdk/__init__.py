"""Rescind on a gateway: train with the fleet, detect, withdraw, verify receipts. No torch."""

from edge_sdk.common.verification import Verification, verify
from edge_sdk.detection.answers import Detection
from edge_sdk.detection.findings import Finding
from edge_sdk.device import Device
from protocol.errors import RescindError, VerificationError

__all__ = [
    "Detection",
    "Device",
    "Finding",
    "RescindError",
    "Verification",
    "VerificationError",
    "verify",
]
