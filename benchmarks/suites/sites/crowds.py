"""A removal's time among many devices, whose records and counts go straight into the store."""

import itertools
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from msgspec.structs import replace

from benchmarks.simulator import Simulator
from benchmarks.suites.sites.quality import trained
from benchmarks.workspace import Figures, Workspace
from coordinator.fleet import enrolment
from coordinator.models.forest import site_trees, solving
from coordinator.requests import receipts
from coordinator.store.folder import Store
from coordinator.store.ledger import Draft, OwnedTree, OwnerStatistics
from coordinator.store.records import Member
from coordinator.training import release
from protocol.crypto.keys import Identity
from protocol.errors import RescindError
from protocol.wire.messages import PROTOCOL

_SILENCE_SECONDS = 600.0  # simulated; by then the roster has stopped calling absent devices


def removal_times(space: Workspace, size: int, repeats: int) -> Figures:
    """Processor seconds from intake to the signed receipt, with no device online."""
    with crowd(space, size) as (fleet, growers, others):
        other = [timed_removal(fleet, name) for name in others[: repeats + 1]][1:]  # one warms up
        grower = [timed_removal(fleet, name) for name in growers[:repeats]]
    found = {
        "other": statistics.median(seconds for seconds, _ in other),
        "grower": statistics.median(seconds for seconds, _ in grower),
        "shipping": statistics.median(seconds for _, seconds in other + grower),
    }
    return found | {"mean": (len(growers) * found["grower"] + len(others) * found["other"]) / size}


@contextmanager
def crowd(space: Workspace, size: int) -> Iterator[tuple[Simulator, list[str], list[str]]]:
    """A fleet with the trees of `space`, its devices that own one, and its other devices.

    They take the counts of that space's real devices in turn.
    """
    draw = random.Random(space.seed)
    forest, counts = _trees_and_counts(trained(space), draw)
    with space.scratch(space.founded()) as copy, closing(Simulator(copy, space.seed)) as fleet:
        store, env = fleet.store, fleet.service.env
        with store.database.transaction():
            sheets = list(itertools.islice(itertools.cycle(counts), size))
            members = [_admit(store, f"d{n}", sheet, draw) for n, sheet in enumerate(sheets)]
            heirs = {old.source: new.source for old, new in zip(counts, members, strict=False)}
            trees = [
                owned and OwnedTree(owned.tree, frozenset(heirs.get(s, s) for s in owned.sources))
                for owned in forest
            ]
            draft = Draft.from_base(base := site_trees.base_of(env.schema, trees, env.classes))
            for member, sheet in zip(members, sheets, strict=True):
                owned = replace(sheet, owner=member.pseudonym, source=member.source)
                draft.statistics[member.pseudonym] = owned
            solving.solve(env, draft)
            model = release.successor(store, draft, store.model.classes)
            release.put_in_service(store, draft, model, "a crowd's counts")
            for member in members:
                store.members[member.name] = replace(member, model=model.version)
        store.database.scrub()  # or the first removal would pay for all this writing
        growers = [member.name for member in members if member.source in base.lineage]
        yield fleet, growers, [member.name for member in members[len(growers) :]]


def _trees_and_counts(
    folder: Path, draw: random.Random
) -> tuple[list[OwnedTree | None], list[OwnerStatistics]]:
    """The counts of the trees' owners come first."""
    store = Store(folder / "fleet")
    with closing(store.database):
        base, counts = store.ledger.base, store.ledger.statistics(store.ledger.draft())
    shuffled = draw.sample(list(counts.values()), len(counts))
    return base.trees, sorted(shuffled, key=lambda owned: owned.source not in base.lineage)


def _admit(store: Store, name: str, counts: OwnerStatistics, draw: random.Random) -> Member:
    enrolment.enroll(store, name, replace=False, entropy=draw.randbytes)
    with store.members.edit(name) as member:
        member.invitation.used, member.state, member.speaks = True, "active", PROTOCOL
        member.keys, member.counts = Identity(draw.randbytes(32)).public, counts.packed.rows
    return member


def timed_removal(fleet: Simulator, name: str) -> tuple[float, float]:
    """Its seconds with shipping aside, and those of the shipping."""
    shipping, ship = [], receipts.ship

    def timed_ship(*arguments: Any) -> None:
        began = time.process_time()
        ship(*arguments)
        shipping.append(time.process_time() - began)

    fleet.service.dispatcher.pump(_SILENCE_SECONDS)
    with patch.object(receipts, "ship", timed_ship):
        started = time.process_time()
        number = fleet.intake.forget_devices([name], method="auto", compromised=False, strict=False)
        while not fleet.store.requests[number].ended:
            fleet.service.work()
        seconds = time.process_time() - started
    if not (request := fleet.store.requests[number]).receipt:
        raise RescindError(f"the removal failed: {request.activity}")
    return seconds - sum(shipping), sum(shipping)
