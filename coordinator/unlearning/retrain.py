"""`retrain`: start again from the base, without the removed data."""

from typing import get_args

from coordinator.audit.decision import PROVENANCE, Policy
from coordinator.models.neural.base import clean_base
from coordinator.store.ledger import Draft
from coordinator.store.records import device_of_source
from coordinator.training.environment import Environment, NoQuorum, Supposition
from coordinator.training.fedavg import train_round
from coordinator.training.learning_rates import training_schedule
from coordinator.unlearning import camouflage
from coordinator.unlearning.judging import wreck_note
from coordinator.unlearning.method import (
    Candidate,
    Job,
    Method,
    Occasion,
    call_fleet,
    note_left_out,
)
from protocol.receipts.statement import Scope


def _run(job: Job, env: Environment) -> Candidate:
    recipe, name = env.recipe, f"retraining for {[request.number for request in job.requests]}"
    quorate = call_fleet(job, env)
    draft = _resumed(job, env, name) or Draft.from_base(clean_base(env))
    if quorate:
        _train(job, env, draft, "" if job.is_trial else name)
    draft, sleepers = _without_sleepers(job, env, draft)
    rounds, notes = len(draft.commitments), [camouflage.NOTE] if sleepers else []
    if rounds < recipe.rounds:
        notes.append(f"No quorum of devices was online, so {rounds} of {recipe.rounds} rounds ran.")
    base = Draft.from_base(env.ledger.base_under(draft))
    if wrecked := wreck_note(env, base, draft):
        draft, notes = base, [wrecked]
    taught = set(map(device_of_source, env.ledger.lineage - draft.lineage))
    note_left_out(env, draft, [device for device in env.staying() if device.pseudonym in taught])
    settings = {"rounds": len(draft.commitments), "local_steps": recipe.local_steps}
    return Candidate(draft, dict(settings), notes, to_pause=sleepers)


def _resumed(job: Job, env: Environment, name: str) -> Draft | None:
    """The rounds from before a restart, unless a device in them has turned out compromised."""
    draft = None if job.is_trial else env.ledger.resume(name)
    return draft if draft and draft.lineage.isdisjoint(env.distrusted_sources()) else None


def _train(job: Job, env: Environment, draft: Draft, name: str = "") -> None:
    """With a `name`, each round is saved under it."""
    schedule = training_schedule(env.recipe, env.recipe.rounds)
    for done in range(len(draft.commitments), len(schedule)):
        env.progress(f"round {done + 1} of {len(schedule)}", done / len(schedule))
        try:
            train_round(env, draft, schedule[done])
        except NoQuorum:
            if job.cannot_wait:
                return
            raise
        if name:
            env.ledger.save(draft, name)


def _without_sleepers(job: Job, env: Environment, draft: Draft) -> tuple[Draft, list[str]]:
    """The fleet trains once more without those who are doubted, to see whether they are why."""
    doubts = camouflage.doubted(job, env, draft)
    if doubts and not all(device.name in doubts for device in env.present()):
        without = Draft.from_base(env.ledger.base_under(draft))
        with env.supposing(Supposition(doubts)):
            _train(job, env, without)
        if sleepers := camouflage.confirmed(job, env, without, doubts):
            return without, sleepers
    return draft, []


RETRAIN = Method(
    "retrain",
    "The model was trained again from the start, without the data.",
    Policy("exact", dict.fromkeys(get_args(Scope), (PROVENANCE,))),
    _run,
    default_for=get_args(Occasion),
)
