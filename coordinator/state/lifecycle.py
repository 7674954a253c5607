"""The life cycle of a deletion request."""

from typing import Literal

RequestState = Literal[
    "received", "scheduled", "unlearning", "auditing", "escalated", "deployed", "failed"
]

# A way back to `scheduled` is a restart, a merged attempt that is redone alone, or `retry`.
TRANSITIONS: dict[RequestState, set[RequestState]] = {
    "received": {"scheduled"},
    "scheduled": {"unlearning", "escalated", "scheduled"},
    "unlearning": {"auditing", "escalated", "scheduled"},
    "auditing": {"deployed", "escalated", "scheduled"},
    "escalated": {"scheduled", "failed"},
    "failed": {"scheduled"},
    "deployed": set(),
}
