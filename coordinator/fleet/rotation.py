"""Hand the coordinator's part over to a new key."""

from msgspec.structs import replace

from coordinator.fleet.enrolment import Entropy
from coordinator.fleet.moving import listening
from coordinator.store.folder import Store
from protocol.crypto.keys import MOST_HANDOVERS, Identity
from protocol.errors import WrongState


def rotate(store: Store, entropy: Entropy) -> None:
    """The earlier keys are kept, to hear devices that have yet to follow. They sign no more."""
    with store.database.transaction():
        config = store.config
        if len(config.later_secrets) >= MOST_HANDOVERS:
            raise WrongState(f"a fleet's key can be handed over {MOST_HANDOVERS} times, and was")
        heir = Identity(entropy(32), store.identity)
        fleet = replace(config.fleet, handovers=heir.handovers)
        store.config = replace(
            config, fleet=fleet, later_secrets=[*config.later_secrets, heir.secret]
        )


def stragglers(store: Store) -> list[str]:
    """Until they follow, they still trust an earlier key."""
    count = len(store.config.later_secrets)
    return [m.name for m in listening(store) if m.keys and m.handovers < count] if count else []
