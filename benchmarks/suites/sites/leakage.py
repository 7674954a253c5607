"""What one gateway can learn of another from the fleet's weights, which every gateway holds."""

from contextlib import closing

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.simulator import Simulator
from benchmarks.suites.sites.quality import train_and_promote, trained
from benchmarks.suites.sites.spaces import SiteSpace
from benchmarks.workspace import Figures
from edge_sdk.common.learning.runtime import runtime_of
from protocol.model.encoder import Flows
from protocol.model.manifest import Model
from protocol.model.partitions import is_port

COLUMNS = {
    "port, one model": "A port is found from one model, %",
    "port, two models": "From the models before and after it left, %",
    "site": "The site that left is named, %",
    "flows": "AUC at telling withdrawn flows from the site's others",
}
_VICTIMS, _SERVICE_ROWS, _WITHDRAWN_ROWS = 4, 200, 100
_PORTS, _GUESSES = np.arange(1024, 2**16), 10


def measure(space: SiteSpace) -> Figures:
    random, found = np.random.default_rng(space.seed), list[Figures]()
    for victim in random.permutation(list(space.rows))[:_VICTIMS].tolist():
        with space.scratch(trained(space)) as copy, closing(Simulator(copy, space.seed)) as fleet:
            found.append(
                _port(space, fleet, victim, random) | _leaving(space, fleet, victim, random)
            )
    return {name: float(np.mean([each[name] for each in found])) for name in found[0]}


def _port(space: SiteSpace, fleet: Simulator, victim: str, random: np.random.Generator) -> Figures:
    """The victim runs a service on a port of its own. The spy knows its flows, but for the port.

    That counts as found if it is among the spy's first ten guesses.
    """
    numeric, classes = space.dataset.schema.numeric, space.dataset.classes
    if (column := next((c for c, name in enumerate(numeric) if is_port(name)), None)) is None:
        return {}
    everyone = Flows.concatenate(space.split.devices)
    benign = np.flatnonzero(everyone.labels == classes.names[classes.benign[0]])
    typical, port = random.choice(benign), random.choice(_PORTS)
    service, guesses = (everyone[np.full(n, typical)] for n in (_SERVICE_ROWS, len(_PORTS)))
    service.numbers[:] *= random.lognormal(0, 0.1, service.numbers.shape).astype(np.float32)
    service.numbers[:, numeric.index("duration")] += random.uniform(0, 1e-4, _SERVICE_ROWS)
    service.numbers[:, column], guesses.numbers[:, column] = port, _PORTS

    fleet.add(victim, service)
    train_and_promote(fleet)
    before = fleet.model
    fleet.withdraw(victim, service)

    def is_found(scores: np.ndarray) -> float:
        return 100.0 * (int((scores >= scores[port == _PORTS]).sum()) <= _GUESSES)

    as_benign = [_logits(model, guesses)[:, classes.benign[0]] for model in (before, fleet.model)]
    return {
        "port, one model": is_found(as_benign[0]),
        "port, two models": is_found(as_benign[0] - as_benign[1]),
    }


def _leaving(
    space: SiteSpace, fleet: Simulator, victim: str, random: np.random.Generator
) -> Figures:
    """The spy has flows to ask about, and sees by which of them two models differ most."""

    def moved(before: Model, flows: Flows) -> np.ndarray:
        return np.asarray(np.abs(_logits(before, flows) - _logits(fleet.model, flows)).sum(axis=1))

    rows, before = space.rows[victim], fleet.model
    asked = rows[random.permutation(len(rows))[: 2 * _WITHDRAWN_ROWS]]
    is_withdrawn = np.arange(len(asked)) % 2 == 0
    fleet.withdraw(victim, asked[is_withdrawn])
    found = {"flows": 100 * float(roc_auc_score(is_withdrawn, moved(before, asked)))}

    before = fleet.model
    fleet.forget([victim])
    named = max(space.test_rows, key=lambda name: moved(before, space.test_rows[name]).mean())
    return found | {"site": 100.0 * (named == victim)}


def _logits(model: Model, flows: Flows) -> np.ndarray:
    return runtime_of(model).logits(model.weights, model.encoder.encode(flows))
