"""Notice agents that share one identity, as those on a cloned memory card do."""

import logging
from collections import deque

_TURNS_KEPT = 6
_REMEMBERED_SECONDS = 600.0

log = logging.getLogger("rescind.roster")


class Twins:
    """They keep taking the connection from each other, while a restarted agent never returns."""

    def __init__(self) -> None:
        self._turns: dict[str, deque[str]] = {}
        self._found: dict[str, tuple[list[str], float]] = {}

    def hear(self, device: str, agent: str, moment: float) -> None:
        turns = self._turns.setdefault(device, deque(maxlen=_TURNS_KEPT))
        if turns and turns[-1] == agent:
            return
        turns.append(agent)
        returning = sorted({each for each in turns if turns.count(each) > 1})
        # One return could be a late packet from before a restart.
        if agent in returning and len(returning) > 1:
            if device not in self.found(moment):
                names = " and ".join(returning)
                log.error("%s is claimed by %s", device, names, extra={"device": device})
            self._found[device] = returning, moment + _REMEMBERED_SECONDS

    def found(self, moment: float) -> dict[str, list[str]]:
        return {device: agents for device, (agents, end) in self._found.items() if moment < end}
