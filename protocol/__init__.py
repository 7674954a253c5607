"""What a coordinator and its devices say to each other. `docs/protocol.md` is the specification."""

from protocol.errors import RescindError, VerificationError

__all__ = ["RescindError", "VerificationError"]
