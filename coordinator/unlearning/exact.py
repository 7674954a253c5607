"""`exact`: leave the data's counts out of a forest, and solve again. Nothing else changes."""

from typing import get_args

from coordinator.audit.decision import PROVENANCE, Policy
from coordinator.models.forest import collecting, pruning
from coordinator.models.forest.family import fresh_draft
from coordinator.models.forest.solving import solve
from coordinator.store.ledger import Draft
from coordinator.store.records import is_own_source
from coordinator.training.environment import Environment
from coordinator.unlearning.method import Candidate, Job, Method, Occasion
from protocol.receipts.statement import Scope


def _run(job: Job, env: Environment) -> Candidate:
    base, stored = env.ledger.base, env.ledger.draft()
    had, left = (int(pruning.standing(base, gone).sum()) for gone in (set[str](), job.sources))
    if left:
        draft = pruning.pruned(env, job.sources)
        recounted = _take_out(job, env, draft)
    else:  # only a forest from an earlier release can lose every tree
        draft, recounted = fresh_draft(env), 0
        staying = (d for d in env.staying() if env.ledger.statistics_of(stored, d.pseudonym))
        draft.left_out = {device.name for device in staying}
    solve(env, draft)

    candidate = Candidate(draft, {"devices_counted_again": recounted, "trees_dropped": had - left})
    if left < had:
        candidate.notes.append(f"{had - left} trees were grown on this data, and went with it.")
    if draft.left_out:
        candidate.notes.append(
            f"All that {len(draft.left_out)} staying device(s) had taught left too, since they "
            "could not count what remains of it. A run brings that back once they are online."
        )
    return candidate


def _take_out(job: Job, env: Environment, draft: Draft) -> int:
    """Whoever keeps some rows counts those again, or loses its whole part. Returns how many did."""
    if any(map(is_own_source, job.sources)):
        collecting.count_own_rows(env, draft, recount=True)
    affected = [
        device
        for device in job.devices
        if (owned := env.ledger.statistics_of(draft, device.pseudonym))
        and owned.source in job.sources
    ]
    staying = {device.name for device in affected if env.is_staying(device.name)}
    able = [d for d in affected if d.name in staying and env.is_active(d.name)]
    env.roll_call([device.name for device in able])
    recounted = collecting.collect(env, draft, able, recount=True)
    for device in affected:
        if device not in recounted:
            draft.statistics[device.pseudonym] = None
    draft.left_out = staying - {device.name for device in recounted}
    return len(recounted)


EXACT = Method(
    "exact",
    "The data's counts were left out, and the model was solved again.",
    Policy("exact", dict.fromkeys(get_args(Scope), (PROVENANCE,))),
    _run,
    default_for=get_args(Occasion),
    books="statistics",
)
