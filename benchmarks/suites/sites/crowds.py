"""A removal's time among many devices, whose records and counts go straight into the store."""

import itertools
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any
from unittest.mock import patch

from msgspec.structs import replace

from benchmarks.simulator import Simulator
from benchmarks.suites.sites.quality import trained
from benchmarks.workspace import Figures, Workspace
from coordinator.fleet import enrolment
from coordinator.fleet.wipes import Wipes
from coordinator.models.forest import solving
from coordinator.requests import receipts
from coordinator.store.folder import Store
from coordinator.store.records import Member
from coordinator.training import release
from protocol.crypto.keys import Identity
from protocol.errors import RescindError
from protocol.receipts.inputs import Hasher, Statement
from protocol.wire.messages import PROTOCOL

_SILENCE_SECONDS = 600.0  # simulated; by then the roster has stopped calling absent devices


def removal_times(space: Workspace, size: int, repeats: int) -> Figures:
    """Processor seconds from intake to the signed receipt, with no device online.

    The devices with the most counts leave, as those take longest, and then as many others.
    """
    with crowd(space, size) as (fleet, names):
        timed_removal(fleet, names.pop())  # to warm up
        leavers = names[:repeats] + random.Random(space.seed).sample(names[repeats:], repeats)
        seconds, shipping = zip(*(timed_removal(fleet, name) for name in leavers), strict=True)
        stored = sum(file.stat().st_size for file in fleet.store.folder.glob("*.db"))
    return {
        "slowest": max(seconds),
        "median": statistics.median(seconds),
        "shipping": statistics.median(shipping),
        "megabytes": stored / 1e6,
    }


@contextmanager
def crowd(space: Workspace, size: int) -> Iterator[tuple[Simulator, list[str]]]:
    """A fleet whose devices take the counts of that space's real ones in turn, and their names.

    Those with the most counts come first.
    """
    draw, real = random.Random(space.seed), Store(trained(space) / "fleet")
    with closing(real.database):
        counts = list(real.ledger.statistics(real.ledger.draft()).values())
    draw.shuffle(counts)
    with space.scratch(space.founded()) as copy, closing(Simulator(copy, space.seed)) as fleet:
        store, draft = fleet.store, fleet.store.ledger.draft()
        with store.database.transaction():
            sheets = list(itertools.islice(itertools.cycle(counts), size))
            sheets.sort(key=lambda sheet: -sheet.packed.size)
            identities = [Identity(draw.randbytes(32)) for _ in sheets]
            members = [_admit(store, f"d{n}", each, draw) for n, each in enumerate(identities)]
            serial, names = (
                store.log.note_asking(m.pseudonym for m in members),
                store.model.classes.names,
            )
            hashers = {
                each.owner: Hasher.of(each.packed.unpack(), draft.encoder) for each in counts
            }
            for member, identity, sheet in zip(members, identities, sheets, strict=True):
                statement = Statement(member.pseudonym, serial, [], [])
                signed = hashers[sheet.owner].sign(
                    identity, store.config.fleet.id, names, statement
                )
                member.counts = sheet.packed.rows
                draft.statistics[member.pseudonym] = replace(
                    sheet, owner=member.pseudonym, source=member.source, signed=signed
                )
            solving.solve(fleet.service.env, draft)
            model = release.successor(store, draft, store.model.classes)
            release.put_in_service(store, draft, model, "a crowd's counts")
            for member in members:
                store.members[member.name] = replace(member, model=model.version)
        store.database.scrub()  # or the first removal would pay for all this writing
        yield fleet, [member.name for member in members]


def _admit(store: Store, name: str, identity: Identity, draw: random.Random) -> Member:
    enrolment.enroll(store, name, replace=False, entropy=draw.randbytes)
    with store.members.edit(name) as member:
        member.invitation.used, member.state, member.speaks = True, "active", PROTOCOL
        member.keys = identity.public
        Wipes(store).begin(member, member.keys.signing)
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
