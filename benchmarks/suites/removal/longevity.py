"""A long training of twenty devices, and then one removal after another, beside retraining."""

import operator
from contextlib import closing
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from benchmarks import measures
from benchmarks.results import Target, Trial, arms_table, paired, target, values
from benchmarks.simulator import Simulator
from benchmarks.suites.sites.quality import train_and_promote
from benchmarks.workspace import Figures, Workspace, model_of

SETTING = "long life"
LONG = 50
LIVES = (LONG, 3 * LONG)  # rounds in all, of one run and of three
STOPS = (10, 15)  # removals after which a retrained model is compared
_RECORD = "removals.json"


def measure(space: Workspace) -> dict[str, Figures]:
    order = np.random.default_rng(space.seed).permutation(list(space.rows)).tolist()
    trained, arms, so_far = space.joined(), {}, 0
    for rounds in LIVES:
        train = partial(_train, runs=(rounds - so_far) // LONG)
        folder = trained = space.stage(f"{rounds} rounds", trained, train)
        arms[f"{rounds} rounds"], so_far = measures.quality(space, model_of(trained)), rounds
        for stop in STOPS:
            name = after(rounds, stop)
            folder = space.stage(name, folder, partial(_remove, space, order[:stop]))
            done = _record(folder)
            arms[name] = done[-1] | {
                "retrainings": sum(not each["without_retraining"] for each in done),
                "shown": sum(each["shown"] for each in done),
                "lowest_z": min(each.get("canaries/z_after", 0) for each in done),
            }
            again = retrained(stop)
            arms[again] = space.figures(again, partial(_retrain, space, folder))
    return arms


def targets(data: str, trials: list[Trial]) -> list[Target]:
    row, again = after(LONG, STOPS[0]), retrained(STOPS[0])
    share = paired(trials, row, again, "megabytes", operator.truediv)
    return [
        target(f"{data}: retrainings after {row}", values(trials, row, "retrainings"), "<=", 0),
        target(
            f"{data}: macro-F1 less retraining's",
            paired(trials, row, again, "macro_f1"),
            ">=",
            -1.5,
        ),
        target(f"{data}: bytes over retraining's", share, "<=", 1 / 20),
    ]


def table(trials: list[Trial]) -> str:
    columns = {
        "macro_f1": "Macro-F1",
        "retrainings": "Retrainings",
        "shown": "Forgetting shown",
        "lowest_z": "Lowest z after",
        "megabytes": "MB",
    }
    return arms_table(trials, trials[0].arms, columns)


def after(rounds: int, removals: int) -> str:
    return f"{rounds} rounds, {removals} removals"


def retrained(removals: int) -> str:
    return f"retrained without {removals}"


def _train(fleet: Simulator, runs: int) -> None:
    for _ in range(runs):
        train_and_promote(fleet, LONG)


def _record(folder: Path) -> list[Figures]:
    file = folder / _RECORD
    return msgspec.json.decode(file.read_bytes(), type=list[Figures]) if file.exists() else []


def _remove(space: Workspace, names: list[str], fleet: Simulator) -> None:
    done = _record(fleet.folder)
    for name in names[len(done) :]:
        figures = measures.removal(space, fleet, "subtract", partial(fleet.forget, [name]))
        removal = fleet.store.requests.values()[-1].removal
        figures["without_retraining"] = bool(removal and removal.method != "retrain")
        figures["shown"] = bool(removal and removal.forgetting_shown)
        done.append({key: float(value) for key, value in figures.items()})
    (fleet.folder / _RECORD).write_bytes(msgspec.json.encode(done))


def _retrain(space: Workspace, folder: Path) -> Figures:
    """As a removal, since a training run would be rejected if it were the worse model."""
    with space.scratch(folder) as copy, closing(Simulator(copy, space.seed)) as fleet:
        name = f"idle-{space.seed}"  # a device without rows, whose removal is a plain retraining
        fleet.join(name, space.split.test[:0])
        return measures.removal(
            space, fleet, "retrain", partial(fleet.forget, [name], method="retrain")
        )
