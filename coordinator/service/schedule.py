"""Training runs that start by themselves, when they are due and there are new rows."""

import logging
import re
from datetime import timedelta
from itertools import zip_longest

from coordinator.models import family_of
from coordinator.store.folder import Store
from coordinator.store.own_rows import PARTS
from coordinator.store.records import Member, Run, Schedule, now
from coordinator.training.environment import Environment
from coordinator.wording import abridged
from protocol.errors import InvalidInput

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_PERIOD = re.compile(r"(\d{1,9}) ?([smhdw]|(?:sec|second|min|minute|hr|hour|day|week)s?)")
_SHORTEST, _LONGEST = 10, 366 * 86_400

log = logging.getLogger("rescind.training")


def set_period(store: Store, every: str | None) -> None:
    if every is None:
        store.schedule = None
        return
    if not (match := _PERIOD.fullmatch(every.strip().lower())):
        raise InvalidInput(f"{every!r} is not a period; write it as 30m, 24h or 7d")
    if not _SHORTEST <= (seconds := int(match[1]) * _UNITS[match[2][0]]) <= _LONGEST:
        raise InvalidInput("a schedule's period is from 10 seconds to 366 days")
    store.schedule = Schedule(seconds, now() + timedelta(seconds=seconds))


def is_due(store: Store) -> bool:
    return bool((schedule := store.schedule) and schedule.due <= now())


def take_turn(store: Store, env: Environment) -> None:
    """Queue a run, or note why not. Either way the next turn keeps the hour."""
    env.call_quorum()
    is_quorate = family_of(store.network).can_train(env)
    with store.database.transaction():
        if not ((schedule := store.schedule) and is_due(store)):
            return
        taking_part = (store.members[device.name] for device in env.present())
        away = (
            m for m in store.members.values() if m.state == "active" and not (m.revoked or m.paused)
        )
        held = store.held and store.runs[store.held.run]
        if held and (held.hold or held.switch_to):  # one that only the gate has held is replaced
            schedule.note = f"skipped, since run {held.number} awaits the person who asked for it"
        elif not is_quorate:
            schedule.note = "skipped, since too few devices were online"
        elif not (
            any(map(_has_new_rows, taking_part)) or _own_rows(store) > store.own_rows_offered
        ):
            schedule.note = "skipped, since there were no new rows"
            if names := [member.name for member in away if _has_new_rows(member)]:
                whose = abridged(names, 5)
                schedule.note = f"skipped, since the new rows are at {whose}, which was away"
        else:
            number = store.runs.next_number()
            store.runs[number] = Run(number, store.recipe.rounds, from_scratch=False)
            schedule.note = f"it started run {number}"
        period = timedelta(seconds=schedule.seconds)
        schedule.due += period * ((now() - schedule.due) // period + 1)
        store.schedule = schedule
    log.info("the schedule's turn: %s", schedule.note)


def rows_on_offer(store: Store, env: Environment) -> tuple[dict[str, list[int]], int]:
    """At a run's start. Those that come during it may be too late, and so stay new."""
    return {d.name: store.members[d.name].counts for d in env.present()}, _own_rows(store)


def note_offered(store: Store, offered: tuple[dict[str, list[int]], int]) -> None:
    """Whatever the gate said, the same rows would get the same answer."""
    by_device, store.own_rows_offered = offered
    for name, counts in by_device.items():
        if (member := store.members[name]).state == "active" and member.offered != counts:
            member.offered = counts
            store.members[name] = member


def _has_new_rows(member: Member) -> bool:
    return any(
        held > seen for held, seen in zip_longest(member.counts, member.offered, fillvalue=0)
    )


def _own_rows(store: Store) -> int:
    return sum(sum(store.own_rows[part].copies) for part in PARTS)
