"""The errors that Rescind raises on purpose."""

from typing import Literal

Reason = Literal[
    "oversized",
    "malformed",
    "unknown sender",
    "bad signature",
    "replayed",
    "stale",
    "non-finite",
    "implausible",
]


class RescindError(Exception):
    """Something was refused or failed. The message gives the cause and the next step."""


class VerificationError(RescindError):
    """A receipt, proof or model is not authentic."""


class StorageFault(RescindError):
    """The disk is full, failing or locked. Nothing was changed, and the work can be repeated."""


class Rejected(RescindError):
    """A message must be dropped, and counted under `reason`."""

    def __init__(self, reason: Reason, detail: str = "") -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason = reason
