"""A device's health as the coordinator keeps it, and what is wrong with it."""

from datetime import timedelta

from coordinator.store.records import Vitals, now
from protocol.wire.messages import LOW_DISK, STARVED_SECONDS, Health

_MOST_MINUTES_OFF = 5
_NEARLY_FULL = 0.9
_LONGEST_IDLE = 50 * 365 * 86_400  # seconds, as after a clock has jumped


def heard(health: Health, earlier: Vitals | None) -> Vitals:
    """To the minute, so that most hellos change nothing that is stored."""
    moment, idle = now(), health.idle
    ahead = round((health.time - moment.timestamp()) / 60)
    is_starved = idle is None or idle > STARVED_SECONDS
    troubles = {
        "not_detecting": is_starved and not health.is_following,
        "no_flows": is_starved and health.is_following,
        "clock": abs(ahead) > _MOST_MINUTES_OFF,
        "disk": health.free < LOW_DISK,
        "rows": health.rows >= _NEARLY_FULL * health.most_rows,
    }
    known = earlier.troubles if earlier else {}
    last = None if idle is None else moment - timedelta(seconds=min(idle, _LONGEST_IDLE))
    return Vitals(
        health.is_following,
        last and last.replace(second=0),
        ahead,
        health.free,
        health.rows,
        health.most_rows,
        {kind: known.get(kind, moment) for kind, applies in troubles.items() if applies},
    )
