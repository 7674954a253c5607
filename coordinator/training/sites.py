"""Have the sites judge a model beside the one in service, each on its held-back rows."""

import zlib
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import msgspec

from coordinator.fleet.dispatcher import Timeout
from coordinator.training.environment import Environment
from protocol.errors import Rejected
from protocol.model.manifest import Predictor
from protocol.parsing import unpack
from protocol.wire.steps import (
    MOST_JUDGED,
    Cell,
    Evaluate,
    EvaluateCorrection,
    EvaluateWithdrawn,
    Scores,
    Step,
)

T = TypeVar("T")

_REPLY = msgspec.msgpack.Decoder(Scores)


def ask_sites(env: Environment, candidate: Predictor, timeout: Timeout) -> dict[str, list[Cell]]:
    """By name, those that answered and hold such rows."""
    return _scores(env, judging(Evaluate, env, candidate), timeout)


def ask_corrections(env: Environment, timeout: Timeout) -> dict[str, list[Cell]]:
    """Likewise for the model in service, without and with each site's own correction."""
    return _scores(env, EvaluateCorrection(), timeout) if env.model.encoder.forest else {}


def ask_about_withdrawn(
    env: Environment, candidate: Predictor, withdrawals: dict[str, str]
) -> dict[str, list[Cell]]:
    """Likewise, but each of these devices judges on the rows of that withdrawal."""
    asked = judging(Evaluate, env, candidate)
    steps = {
        name: EvaluateWithdrawn(asked.candidate, asked.parts, withdrawal)
        for name, withdrawal in withdrawals.items()
        if env.is_online(name)
    }
    return env.ask(steps, partial(_checked, classes=env.classes), 0, briefly(env)) if steps else {}


def judging(kind: type[Evaluate], env: Environment, candidate: Predictor) -> Evaluate:
    lacking = [part for digest, part in candidate.parts.items() if digest not in env.model.parts]
    return kind(candidate.description, list(map(zlib.compress, lacking)))


def ask_each(
    env: Environment, step: Step, parse: Callable[[bytes], T], timeout: Timeout
) -> dict[str, T]:
    asked = env.present()
    most, found = env.recipe.devices_per_round, dict[str, T]()
    for start in range(0, len(asked), most):
        if timeout.seconds > 0:
            steps = {device.name: step for device in asked[start : start + most]}
            found |= env.ask(steps, parse, 0, timeout)
    # Rows that a request has covered meanwhile have no say, and their scores are not kept.
    return {d.name: found[d.name] for d in asked if d.name in found and env.is_unchanged(d)}


def briefly(env: Environment) -> Timeout:
    """For a removal, which no site may hold up for longer than a roll call."""
    return Timeout(lambda _: True, env.recipe.roll_call_seconds)


def _scores(env: Environment, step: Step, timeout: Timeout) -> dict[str, list[Cell]]:
    found = ask_each(env, step, partial(_checked, classes=env.classes), timeout)
    excluded = env.excluded_classes()
    kept = {n: [cell for cell in cells if cell.label not in excluded] for n, cells in found.items()}
    return {name: cells for name, cells in kept.items() if cells}


def _checked(data: bytes, classes: int) -> list[Cell]:
    cells, rows = unpack(data, _REPLY).cells, Counter[int]()
    for cell in cells:
        rows[cell.label] += cell.rows
        if max(cell.label, cell.before, cell.after) >= classes:
            raise Rejected("malformed", "a score is of a class that the fleet lacks")
    if max(rows.values(), default=0) > MOST_JUDGED:
        raise Rejected("oversized", "too many rows were judged")
    return cells
