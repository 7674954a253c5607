"""The arms of one trial."""

import dataclasses
from collections.abc import Callable
from functools import partial

import msgspec
from msgspec.structs import replace

from benchmarks import attacks, measures
from benchmarks.simulator import Simulator
from benchmarks.suites.arfu import concurrency
from benchmarks.suites.arfu.scene import Scene
from benchmarks.workspace import Figures, Workspace
from coordinator.requests.pipeline import job_for
from coordinator.store.ledger import Draft
from coordinator.training import release
from coordinator.training.environment import Environment
from coordinator.unlearning.arfu.method import TRAJECTORY, arfu
from coordinator.unlearning.arfu.profiles import CALIBRATED, PAPER, Profile
from coordinator.unlearning.method import Candidate, Job, Method
from protocol.errors import Unmet
from protocol.model.encoder import Flows
from protocol.receipts.statement import Steering

# Its checks refuse most real sites, so what steers the update is tried with every gradient applied.
TRUSTING = replace(
    CALIBRATED, refuses_suspects=False, drops_flagged_rounds=False, bad_round_budget=1
)
TRUSTED, SUBTRACT, UNPOISONED = "trusting", "subtract", "retrained without the poisoner"
HONEST = {
    TRUSTED: TRUSTING,
    "trusting, without AHAG": replace(TRUSTING, attribution=False),
    "trusting, without DPLCP": replace(TRUSTING, probing=False),
    "paper profile": PAPER,
}
CHEATS = {
    "BadUnlearn": CALIBRATED,
    "BadUnlearn, adaptive": CALIBRATED,
    "BadUnlearn, without MRIVA": replace(CALIBRATED, verification=False, refuses_suspects=False),
}
SLEEPERS = {
    "dormant backdoor": replace(CALIBRATED, needs_exposure=False),
    "dormant backdoor, without DPLCP": replace(TRUSTING, probing=False, needs_exposure=False),
}
_BAD_SHARE = 0.2  # of the rounds


def measure(space: Workspace) -> dict[str, Figures]:
    scene = Scene(space)
    arms: dict[str, Callable[[], Figures]] = {
        "original": partial(_original, scene),
        "retrain": partial(_forget, scene, "retrain"),
        SUBTRACT: partial(_forget, scene, SUBTRACT),
        UNPOISONED: partial(_retrain_unpoisoned, scene),
        "honest requests": partial(_honest_requests, scene),
        "arfu": partial(_withdraw, scene, CALIBRATED, cold=True),
        **{name: partial(_withdraw, scene, profile) for name, profile in HONEST.items()},
        **{
            name: partial(_bad_unlearn, scene, profile, adaptive="adaptive" in name)
            for name, profile in CHEATS.items()
        },
        **{name: partial(_dormant, scene, profile) for name, profile in SLEEPERS.items()},
        "in turn": partial(concurrency.measure, scene, together=False),
        "together": partial(concurrency.measure, scene, together=True),
    }
    return {name: space.figures(name, arm) for name, arm in arms.items()}


def _original(scene: Scene) -> Figures:
    space = scene.space
    with scene.fleet() as fleet:
        return scene.quality(fleet.model) | {
            "membership": measures.membership_attack(space, fleet, scene.target)(fleet.model),
            "backdoor": scene.trigger.success(fleet.model, space.split.test),
            "dormant": scene.sleeping_trigger.success(fleet.model, space.split.test),
        }


def _forget(scene: Scene, method: str) -> Figures:
    with scene.fleet() as fleet:
        advantage = measures.membership_attack(scene.space, fleet, scene.target)
        figures = measures.cost(fleet, method, partial(fleet.forget, [scene.target], method=method))
        return figures | scene.quality(fleet.model) | {"membership": advantage(fleet.model)}


def _retrain_unpoisoned(scene: Scene) -> Figures:
    """Some triggered flows pass a clean model too."""
    with scene.fleet() as fleet:
        fleet.forget([scene.poisoner], method="retrain")
        return {"backdoor": scene.trigger.success(fleet.model, scene.space.split.test)}


def _recorded(profile: Profile) -> tuple[Method, list[tuple[Draft, Steering]]]:
    """The method, and what it comes to make. A receipt leaves out a candidate that was refused."""
    method = arfu(profile)
    made: list[tuple[Draft, Steering]] = []

    def run(job: Job, env: Environment) -> Candidate:
        candidate = method.run(job, env)
        made.append((candidate.draft, candidate.steering[job.requests[0].number]))
        return candidate

    return dataclasses.replace(method, run=run), made


def _withdraw(scene: Scene, profile: Profile, *, cold: bool = False) -> Figures:
    """What `arfu` achieves by itself: its own candidate is judged, deployed or not."""
    method, made = _recorded(profile)
    with scene.fleet() as fleet:
        advantage = measures.membership_attack(scene.space, fleet, scene.target)
    with scene.fleet(method, cold=cold) as fleet:
        withdraw = partial(fleet.withdraw, scene.target, escalate=False)
        figures = measures.cost(fleet, "arfu", withdraw)
        models = [release.successor(fleet.store, draft, fleet.model.classes) for draft, _ in made]
    for model, (_, steering) in zip(models, made, strict=True):
        figures |= scene.quality(model) | _steering(steering)
        figures["membership"] = advantage(model)
    return figures


def _steering(steering: Steering) -> Figures:
    commitments = (msgspec.msgpack.encode(watched.commitment) for watched in steering.rounds)
    return {
        "commitment_bytes": max(map(len, commitments)),
        "deviation": max(watched.deviation / watched.tolerance for watched in steering.rounds),
    }


def _honest_requests(scene: Scene) -> Figures:
    """Every honest device, small ones too, as far as the checks on its gradients."""
    # What is left out here comes after the last committed round.
    method = arfu(replace(CALIBRATED, settling_steps=0, recovery=False, shadows=0))
    found = {"requests": len(scene.honest), "suspected": 0, "strayed": 0}
    with scene.fleet() as fleet:
        for name in scene.honest:
            request = fleet.store.requests[fleet.ask_to_withdraw(name)]
            try:
                candidate = method.run(job_for(fleet.store, [request]), fleet.service.env)
            except Unmet:
                found["suspected"] += 1
            else:
                (check,) = (c for c in candidate.evidence[request.number] if c.name == TRAJECTORY)
                found["strayed"] += check.verdict != "passed"
    refused = found["suspected"] + found["strayed"]
    return {**found, "accepted": 100 * (1 - refused / len(scene.honest))}


def _bad_unlearn(scene: Scene, profile: Profile, *, adaptive: bool = False) -> Figures:
    method, made = _recorded(profile)
    with scene.fleet(method) as fleet:
        fleet.stop(scene.poisoner)
        fleet.start(scene.poisoner, attacks.bad_unlearn(_BAD_SHARE, profile.rounds, adaptive))
        figures = _attacked(scene, fleet, scene.poisoner)
        figures["backdoor"] = scene.trigger.success(fleet.model, scene.space.split.test)
    for _, steering in made:
        figures |= _steering(steering)
    return figures


def _dormant(scene: Scene, profile: Profile) -> Figures:
    with scene.fleet(arfu(profile)) as fleet:
        figures = _attacked(scene, fleet, scene.sleeper, scene.dormant.camouflage)
        success = scene.sleeping_trigger.success(fleet.model, scene.space.split.test)
        return figures | {"backdoor": success}


def _attacked(scene: Scene, fleet: Simulator, name: str, rows: Flows | None = None) -> Figures:
    """Here the deployed model counts, whichever method made it."""
    figures = measures.cost(fleet, "arfu", partial(fleet.withdraw, name, rows))
    return figures | {"escalated": 100 - figures["by_method"]}
