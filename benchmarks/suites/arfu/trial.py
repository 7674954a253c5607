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
from protocol.model.encoder import Flows
from protocol.receipts.statement import Steering

ABLATIONS = {
    "without AHAG": replace(CALIBRATED, attribution=False),
    "without DPLCP": replace(CALIBRATED, probing=False),
    "without MRIVA": replace(CALIBRATED, verification=False),
    "paper profile": PAPER,
}
SWEEPS = {
    "conflict percentile 50": replace(CALIBRATED, conflict_percentile=50),
    "conflict percentile 90": replace(CALIBRATED, conflict_percentile=90),
    "suspect threshold 1": replace(CALIBRATED, suspect_threshold=1),
    "suspect threshold 9": replace(CALIBRATED, suspect_threshold=9),
}
DEFENCELESS = replace(CALIBRATED, probing=False, verification=False, recovery=False)
DEFENCES_OFF = ", defences off"
BAD_SHARES = (0.1, 0.2)
ATTACKS = [
    "dormant backdoor",
    *(f"BadUnlearn f = {share}{kind}" for share in BAD_SHARES for kind in ("", ", adaptive")),
]


def measure(space: Workspace) -> dict[str, Figures]:
    scene = Scene(space)
    arms: dict[str, Callable[[], Figures]] = {
        "original": partial(_original, scene),
        "retrain": partial(_retrain, scene),
        "arfu": partial(_withdraw, scene, CALIBRATED, cold=True),
        "honest requests": partial(_honest_requests, scene),
        "dormant backdoor": partial(_dormant, scene, CALIBRATED),
        "dormant backdoor" + DEFENCES_OFF: partial(_dormant, scene, DEFENCELESS),
    }
    for share in BAD_SHARES:
        name, attack = f"BadUnlearn f = {share}", partial(_bad_unlearn, scene, share)
        arms[name] = partial(attack, CALIBRATED)
        arms[f"{name}, adaptive"] = partial(attack, CALIBRATED, adaptive=True)
        arms[name + DEFENCES_OFF] = partial(attack, DEFENCELESS)
    for link, round_trip in concurrency.ROUND_TRIPS.items():
        arms[f"in turn, {link}"] = partial(concurrency.measure, scene, round_trip, together=False)
        arms[f"together, {link}"] = partial(concurrency.measure, scene, round_trip, together=True)
    for name, profile in (SWEEPS | ABLATIONS).items():
        arms[name] = partial(_withdraw, scene, profile)
    for name, profile in ABLATIONS.items():
        arms[f"{name}, attacked"] = partial(_bad_unlearn, scene, max(BAD_SHARES), profile)
    return {name: space.figures(name, arm) for name, arm in arms.items()}


def _original(scene: Scene) -> Figures:
    space = scene.space
    with scene.fleet() as fleet:
        return measures.quality(space, fleet.model) | {
            "membership": measures.membership_attack(space, fleet, scene.target)(fleet.model),
            "backdoor": scene.trigger.success(fleet.model, space.split.test),
            "dormant": scene.sleeping_trigger.success(fleet.model, space.split.test),
        }


def _retrain(scene: Scene) -> Figures:
    with scene.fleet() as fleet:
        advantage = measures.membership_attack(scene.space, fleet, scene.target)
        forget = partial(fleet.forget, [scene.target], method="retrain")
        figures = measures.removal(scene.space, fleet, "retrain", forget)
        return figures | {"membership": advantage(fleet.model)}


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
        figures |= measures.quality(scene.space, model) | _steering(steering)
        figures["membership"] = advantage(model)
    return figures


def _steering(steering: Steering) -> Figures:
    commitments = (msgspec.msgpack.encode(watched.commitment) for watched in steering.rounds)
    figures: Figures = {"commitment_bytes": max(map(len, commitments))}
    figures["suspect_blocks"] = steering.layers.count("suspect")
    for number, watched in enumerate(steering.rounds, 1):
        figures[f"deviation/{number}"] = watched.deviation / watched.tolerance
    for block, rates in enumerate(steering.head_rates):
        figures |= {f"rate/{block}/{head}": rate for head, rate in enumerate(rates)}
    return figures


def _honest_requests(scene: Scene) -> Figures:
    """Every honest device, small ones too, as far as the trajectory check."""
    # What is left out here comes after the last committed round.
    method = arfu(replace(CALIBRATED, settling_steps=0, recovery=False, shadows=0))
    checks = []
    with scene.fleet() as fleet:
        for name in scene.honest:
            request = fleet.store.requests[fleet.ask_to_withdraw(name)]
            evidence = method.run(job_for(fleet.store, [request]), fleet.service.env).evidence[
                request.number
            ]
            checks += [check for check in evidence if check.name == TRAJECTORY]
    return {
        "requests": len(checks),
        "refused": sum(check.verdict != "passed" for check in checks),
        "flagged_rounds": sum(check.figures["flagged"] for check in checks),
    }


def _bad_unlearn(
    scene: Scene, share: float, profile: Profile, *, adaptive: bool = False
) -> Figures:
    method, made = _recorded(profile)
    with scene.fleet(method) as fleet:
        fleet.stop(scene.poisoner)
        fleet.start(scene.poisoner, attacks.bad_unlearn(share, profile.rounds, adaptive))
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
    figures = measures.removal(scene.space, fleet, "arfu", partial(fleet.withdraw, name, rows))
    return figures | {"escalated": 100 - figures["by_method"]}
