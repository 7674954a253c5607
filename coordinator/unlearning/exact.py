"""`exact`: leave the data's trees and statistics out, and solve again."""

from typing import get_args

from coordinator.audit import sites
from coordinator.audit.decision import PROVENANCE, Policy
from coordinator.audit.utility import release_check
from coordinator.models.forest import collecting, seed_trees, site_trees
from coordinator.models.forest.pruning import pruned
from coordinator.models.forest.solving import solve
from coordinator.store.ledger import Draft
from coordinator.training.environment import Environment
from coordinator.training.sites import ask_sites, briefly
from coordinator.unlearning.judging import wreck_note
from coordinator.unlearning.method import Candidate, Job, Method, Occasion, call_fleet
from protocol.model.trees import TREES
from protocol.receipts.statement import Scope


def _run(job: Job, env: Environment) -> Candidate:
    if not env.ledger.base.trees:  # the seed rows grew them all
        if job.reshapes_base:
            return _from_seed_rows(job, env)
        return _recounted(job, env, env.ledger.draft())
    draft, had = pruned(env, job.sources), site_trees.standing(env.ledger.base)
    if job.reshapes_base:
        site_trees.count_own_rows(env, draft)
    candidate, left = (
        _recounted(job, env, draft),
        site_trees.standing(env.ledger.base_under(draft)),
    )
    candidate.settings["trees_dropped"] = had - left
    if left == had:
        return candidate
    if _calls_for_new_trees(job, left) and (regrown := _regrown(job, env, candidate.draft)):
        regrown.settings["trees_dropped"] = had - left
        return regrown
    candidate.needs_training = not left
    candidate.notes.append(
        f"{left} of {TREES} trees are left, until the next training."
        if left
        else "No tree is left, so the model DETECTS NOTHING. It trains once devices are online."
    )
    return candidate


def _calls_for_new_trees(job: Job, left: int) -> bool:
    """They take the whole fleet's time, which no departure waits for, nor one withdrawn tree."""
    only_rows = all(request.asked.scope == "rows" for request in job.requests)
    is_ordered = any(request.asked.order for request in job.requests)
    return job.reshapes_base or (only_rows and (is_ordered or left < TREES - 1))


def _regrown(job: Job, env: Environment, current: Draft) -> Candidate | None:
    holders = [d for d in env.active() if env.ledger.statistics_of(current, d.pseudonym)]
    if not (env.call_quorum() and (draft := site_trees.regrown(env, current))):
        return None
    has_trees = site_trees.standing(env.ledger.base_under(current))
    if has_trees and _is_worse(job, env, draft, current):
        return None
    counted = sum(bool(draft.statistics.get(device.pseudonym)) for device in holders)
    return _candidate(draft, counted, len(holders))


def _recounted(job: Job, env: Environment, draft: Draft) -> Candidate:
    """A device that withdrew only some rows counts the others again."""
    named, stored = {device.name for device in job.devices}, env.ledger.draft()
    active = (device for device in env.active() if device.name in named)
    staying = [d for d in active if env.ledger.statistics_of(stored, d.pseudonym)]
    env.roll_call([device.name for device in staying])
    if counted := collecting.collect(env, recounted := draft.copy(), staying, env.patience):
        solve(env, recounted)
        if not _is_worse(job, env, recounted, draft):
            return _candidate(recounted, len(counted), len(staying))
    solve(env, draft)
    return _candidate(draft, 0, len(staying))


def _is_worse(job: Job, env: Environment, draft: Draft, without: Draft) -> bool:
    """Utility cannot refuse this method, so new counts in it would be a way past the release gate.

    What the removal itself costs shows `without` them too, and is not held against them.
    """

    def objectors(judged: Draft) -> set[str]:
        scores = ask_sites(env, env.preview(judged), briefly(env))
        found = {name for name, cells in scores.items() if sites.losses(cells, env.model.classes)}
        return found - {device.name for device in job.devices}

    def fails(before: Draft) -> bool:
        return release_check(env.predictions(before), env.predictions(draft)).verdict == "failed"

    is_failing, objecting = fails(env.ledger.draft()), objectors(draft)
    if not (is_failing or objecting):
        return False
    solve(env, without := without.copy())
    return (is_failing and fails(without)) or not objecting <= objectors(without)


def _from_seed_rows(job: Job, env: Environment) -> Candidate:
    """A class or own rows have shaped every tree, and with that every device's statistics."""
    call_fleet(job, env, "count their rows again")
    base, devices = seed_trees.fresh_draft(env), env.active()
    counted = len(collecting.collect(env, draft := base.copy(), devices))
    solve(env, draft)
    if note := wreck_note(env, base, draft):
        return Candidate(base, {"devices_counted_again": 0}, [note])
    return _candidate(draft, counted, len(devices))


def _candidate(draft: Draft, counted: int, wanted: int) -> Candidate:
    note = f"The other rows of {wanted - counted} device(s) are left out until the next training."
    return Candidate(draft, {"devices_counted_again": counted}, [note] * (counted < wanted))


EXACT = Method(
    "exact",
    "The data's statistics and trees were left out, and the model was solved again.",
    Policy("exact", dict.fromkeys(get_args(Scope), (PROVENANCE,))),
    _run,
    default_for=get_args(Occasion),
    books="statistics",
)
