"""What a coordinator and its devices say to each other. `docs/protocol.md` is the specification."""

from protocol.errors import (
    Damaged,
    InvalidInput,
    NotFound,
    RescindError,
    StorageFault,
    Unavailable,
    Unmet,
    VerificationError,
    WrongState,
)

__all__ = [
    "Damaged",
    "InvalidInput",
    "NotFound",
    "RescindError",
    "StorageFault",
    "Unavailable",
    "Unmet",
    "VerificationError",
    "WrongState",
]
