"""Put an audited model in service, and purge what the removed data shaped."""

from coordinator.audit.decision import Decision
from coordinator.learning import releasing
from coordinator.removal.case import Candidate, Case, Method
from coordinator.state.own_rows import PARTS
from coordinator.state.records import Request, now
from coordinator.state.store import Store
from protocol.model import Model
from protocol.statement import Cost, Removal


def commit(
    case: Case,
    method: Method,
    candidate: Candidate,
    model: Model,
    decisions: dict[int, Decision],
    cost: Cost,
) -> None:
    """Model, ledger, purge and the statement of it all: one transaction."""
    store, forget_class = case.context.store, case.forget_class
    numbers, strength = ", ".join(map(str, decisions)), method.policy.strength
    if strength != "exact" and model.description.weights != case.before.description.weights:
        candidate.draft.wear = candidate.draft.wear.plus(removals=len(case.members))
    with store.database.transaction():
        before = store.release.entry
        after = releasing.release(store, candidate.draft, model, f"request {numbers}")
        for number, decision in decisions.items():
            with store.requests.edit(number) as request:
                if request.demand.of_devices:
                    _purge_devices(store, request, decision)
                elif forget_class is not None:
                    _purge_class(store, forget_class)
                request.activity = "shipping the model"
                request.removal = Removal(
                    fleet=store.config.fleet.id,
                    request=request.demand,
                    method=method.name,
                    strength=strength,
                    settings=candidate.settings,
                    before=before,
                    after=after,
                    forgetting_shown=decision.forgetting_shown,
                    checks=decision.checks,
                    canaries=decision.canaries,
                    commitments=candidate.draft.commitments,
                    escalations=request.attempts,
                    masked=[] if forget_class is None else request.subjects,
                    notes=candidate.notes + decision.notes,
                    cost=cost,
                    unconfirmed=[],
                    issued=now(),
                    steering=candidate.steering.get(number),
                    diagnostics=candidate.diagnostics,
                )


def _purge_devices(store: Store, request: Request, decision: Decision) -> None:
    revealed = [test.canary for test in decision.canaries]
    for name in request.subjects:
        with store.members.edit(name) as member:
            member.canaries = [canary for canary in member.canaries if canary not in revealed]
            if request.demand.scope == "device":
                member.state, member.counts, member.canaries = "removed", [], []
            member.peak_z = 0.0


def _purge_class(store: Store, index: int) -> None:
    for part in PARTS:
        store.own_rows[part] = store.own_rows[part].without([index])
    for member in store.members.values():
        if index < len(member.counts) and member.counts[index]:
            member.counts[index] = 0
            store.members[member.name] = member
