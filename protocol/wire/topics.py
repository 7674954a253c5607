"""Who can be addressed, and on which MQTT topics."""

import re
from dataclasses import dataclass

from protocol.errors import InvalidInput

COORDINATOR = "coordinator"
_TICKET = ".ticket"
_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,62}")
_PREFIX = re.compile(r"[A-Za-z0-9_.-]{1,32}(/[A-Za-z0-9_.-]{1,32}){0,4}")


def check_device_name(name: str) -> str:
    """Names become topic levels and file names, so only harmless characters are allowed."""
    if not _NAME.fullmatch(name) or name == COORDINATOR:
        raise InvalidInput(
            f"{name!r} cannot name a device; use up to 63 lower-case letters, digits, '-' and '_', "
            f"and not {COORDINATOR!r}"
        )
    return name


def ticket_holder(device: str) -> str:
    """The name under which a device speaks until its own keys are known."""
    return device + _TICKET


def device_of(peer: str) -> str:
    return peer.removesuffix(_TICKET)


@dataclass(frozen=True)
class Topics:
    prefix: str
    fleet: str

    def __post_init__(self) -> None:
        if not _PREFIX.fullmatch(self.prefix):
            raise InvalidInput(
                f"{self.prefix!r} cannot be a topic prefix; use up to 5 levels of up to 32 "
                "letters, digits, '.', '-' and '_'"
            )

    def route(self, sender: str, recipient: str) -> str:
        if recipient == COORDINATOR:
            return f"{self.prefix}/{self.fleet}/up/{device_of(sender)}"
        return f"{self.prefix}/{self.fleet}/down/{device_of(recipient)}"

    def inbox(self, name: str) -> str:
        return self.route("+" if name == COORDINATOR else COORDINATOR, name)
