"""What an audit costs, and whether it notices a single row."""

import statistics
import time
from contextlib import closing

import msgspec
import numpy as np

from benchmarks.simulator import Simulator
from benchmarks.suites.sites import crowds
from benchmarks.suites.sites.quality import trained
from benchmarks.workspace import Figures, Workspace
from coordinator import Coordinator
from coordinator.fleet.witnesses import Prover
from coordinator.models.forest import solving
from coordinator.models.forest.collecting import own_statistics
from coordinator.store.own_rows import OwnRows
from coordinator.training import release
from edge_sdk import verify
from edge_sdk.common import recomputing
from protocol.model.encoder import Flows
from protocol.wire.messages import Witnessed

_REMOVALS, _KEPT_ROWS = 5, 20
_HELLOS = 3  # that a release may cost, each with the cosignature


def cost(space: Workspace, size: int) -> Figures:
    """Processor seconds, and the most bytes that a release adds to one gateway's messages."""
    with crowds.crowd(space, size) as (fleet, names):
        store, bundle = fleet.store, fleet.folder / "bundle"
        seen = Witnessed(store.model.version, 1, len(store.log.leaves()), bytes(72))
        removals = [crowds.timed_removal(fleet, name)[0] for name in names[:: size // _REMOVALS]]
        prover = Prover(store)
        proofs = (prover.proof(member, seen) for member in store.members.values())
        longest = max(len(msgspec.msgpack.encode({"proof": proof})) for proof in proofs)
        Coordinator(store.folder).export(1, bundle, audit=True)
        started = time.process_time()
        verify(bundle, store.folder / "coordinator.pub", recompute=True)
        return {
            "seconds": (seconds := time.process_time() - started),
            "removals": seconds / statistics.median(removals),
            "bundle MB": sum(file.stat().st_size for file in bundle.iterdir()) / 1e6,
            "witness bytes": longest + _HELLOS * len(msgspec.msgpack.encode({"witnessed": seen})),
        }


def kept_rows(space: Workspace) -> Figures:
    """The coordinator solves with one row more than it lists. It is a copy of any training row."""
    rows = Flows.concatenate(list(space.rows.values()))
    with space.scratch(trained(space)) as copy, closing(Simulator(copy, space.seed)) as fleet:
        store, classes, misfits = fleet.store, fleet.model.classes, []
        totals = store.ledger.totals(draft := store.ledger.draft(), len(classes.names))
        for place in np.random.default_rng(space.seed).choice(len(rows), _KEPT_ROWS):
            row = OwnRows.of(rows[place : place + 1], classes.names)
            kept = own_statistics(row, draft.encoder, len(classes.names), "")
            if kept and (solve := store.release.entry.solve):
                solving.solve_from(totals + kept.weighted(), draft, store.ledger.base, classes)
                model = release.successor(store, draft, classes)
                misfits.append(recomputing.count_misfits(model, solve, totals))
    return {"caught": 100 * np.mean(np.array(misfits) > 0), "fewest misfits": min(misfits)}
