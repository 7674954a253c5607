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


class InvalidInput(RescindError):
    """An argument or a file is wrong, or past a limit. Nothing was changed."""


class NotFound(RescindError):
    """There is no such device, request, class, row, folder or file."""


class WrongState(RescindError):
    """It cannot be done as things stand: it is done already, under way, or ruled out."""


class Unavailable(RescindError):
    """The broker, the coordinator, devices or a library are not there. Stored work stands."""


class Unmet(RescindError):
    """The work was done, and did not give what was asked: a rejected run, or a failed request."""


class Damaged(RescindError):
    """A folder or a backup is damaged, or from a newer release. It was left as it is."""


class VerificationError(RescindError):
    """A receipt, proof or model is not authentic."""


class StorageFault(RescindError):
    """The disk is full, failing or locked. Nothing was changed, and the work can be repeated."""


class Rejected(RescindError):
    """A message must be dropped, and counted under `reason`."""

    def __init__(self, reason: Reason, detail: str = "") -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason = reason
