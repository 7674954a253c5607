"""Put an audited model in service, and purge what the removed data shaped."""

from coordinator.audit.trial import Audit, Trial
from coordinator.learning import releasing
from coordinator.state.own_rows import PARTS
from coordinator.state.records import Request, now
from coordinator.state.store import Store
from protocol.statement import Cost, Removal


def commit(trial: Trial, audits: dict[int, Audit], cost: Cost) -> None:
    """Model, ledger, purge and the statement of it all: one transaction."""
    case, candidate, store = trial.case, trial.candidate, trial.case.context.store
    forget_class, numbers = case.forget_class, ", ".join(map(str, audits))
    if trial.method.strength != "exact":
        candidate.draft.wear = candidate.draft.wear.plus(removals=len(case.members))
    with store.database.transaction():
        before = store.release.entry
        after = releasing.release(store, candidate.draft, trial.after, f"request {numbers}")
        for number, audit in audits.items():
            with store.requests.edit(number) as request:
                if request.demand.of_devices:
                    _purge_devices(store, request, audit)
                elif forget_class is not None:
                    _purge_class(store, forget_class)
                request.activity = "shipping the model"
                request.removal = Removal(
                    fleet=store.config.fleet.id,
                    request=request.demand,
                    method=trial.method.name,
                    strength=trial.method.strength,
                    settings=candidate.settings,
                    before=before,
                    after=after,
                    forgetting_shown=audit.forgetting_shown,
                    checks=audit.checks,
                    canaries=audit.canaries,
                    commitments=candidate.draft.commitments,
                    escalations=request.attempts,
                    masked=[] if forget_class is None else request.subjects,
                    notes=candidate.notes + audit.notes,
                    cost=cost,
                    unconfirmed=[],
                    issued=now(),
                    steering=candidate.steering.get(number),
                    diagnostics=candidate.diagnostics,
                )


def _purge_devices(store: Store, request: Request, audit: Audit) -> None:
    revealed = [test.canary for test in audit.canaries]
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
