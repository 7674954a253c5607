"""Gather from the store what an audit needs. The canaries go here, and never to a method."""

from coordinator.audit.evidence import Claim, Evidence, Planted
from coordinator.models import family_of
from coordinator.store.folder import Store
from coordinator.store.records import Request, device_source
from coordinator.unlearning.method import Candidate
from protocol.receipts.statement import Check


def gather(store: Store, requests: list[Request], candidate: Candidate | None = None) -> Evidence:
    """Without a `candidate`, the evidence as it is before any method has run."""
    reported = candidate.evidence if candidate else {}
    return Evidence(
        claims={r.number: _claim(store, r, reported.get(r.number, [])) for r in requests},
        lineage=frozenset(candidate.draft.lineage) if candidate else store.ledger.lineage,
        seed=store.own_rows["seed"],
        validation=store.own_rows["validation"],
        base=store.ledger.base,
        excluded=store.excluded_classes(),
    )


def _claim(store: Store, request: Request, reported: list[Check]) -> Claim:
    scope, sources = request.asked.scope, frozenset(request.sources)
    tested = request.asked.of_devices and family_of(store.network).learns_canaries
    planted = _planted(store, request.subjects, sources & store.ledger.lineage) if tested else []
    return Claim(scope, sources, request.strict, store.label_of(request), planted, reported)


def _planted(store: Store, names: list[str], at_stake: frozenset[str]) -> list[Planted]:
    return [
        Planted(
            member.pseudonym,
            [c for c in member.canaries if device_source(member.pseudonym, c.version) in at_stake],
            member.peak_z,
        )
        for member in map(store.member, names)
        if any(map(member.is_source, at_stake))
    ]
