"""`removal`: a poisoned device leaves by `subtract` and a class by `feddam`, beside retraining."""

import operator
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from benchmarks import measures
from benchmarks.results import Target, Trial, arms_table, by_data, paired, target, values
from benchmarks.simulator import Simulator
from benchmarks.workspace import Figures, Workspace, model_of
from coordinator.demo.datasets import RT_IOT2022, UNSW_NB15
from coordinator.demo.script import most_common_attack
from coordinator.demo.trigger import Trigger
from coordinator.training.metrics import Predictions, predictions_on
from edge_sdk.common.learning.runtime import runtime_for
from edge_sdk.common.learning.training import Examples
from protocol.model.manifest import Classes, Model

DATA = (UNSW_NB15, RT_IOT2022)
SEEDS = (1, 2, 3)
_FURTHER_ROUNDS = 5


def workspaces(space: Workspace, first_seed: bool) -> list[Workspace]:
    return [space]


def measure(space: Workspace) -> dict[str, Figures]:
    joined, test = space.joined(), space.split.test
    trigger = Trigger.choose(space.split.coordinator, model_of(joined), space.seed)
    attacker = space.attackers[0]

    def poison_and_train(fleet: Simulator) -> None:
        fleet.add(attacker, trigger.poison(space.rows[attacker], space.seed))
        fleet.train()

    trained = space.stage("poisoned", joined, poison_and_train)

    def judged(model: Model) -> Figures:
        return measures.quality(space, model) | {"backdoor": trigger.success(model, test)}

    def on_copy(act: Callable[[Simulator], Figures]) -> Callable[[], Figures]:
        def run() -> Figures:
            with space.scratch(trained) as copy, closing(Simulator(copy, space.seed)) as fleet:
                return act(fleet)

        return run

    def remove(fleet: Simulator, method: str) -> Figures:
        fleet.stop(attacker)
        cost = measures.removal(
            space, fleet, method, lambda: fleet.forget([attacker], method=method, compromised=True)
        )
        return cost | judged(fleet.model)

    arms = {
        "coordinator alone": lambda: judged(model_of(joined)),
        "federated, poisoned": lambda: judged(model_of(trained)),
        "subtract": on_copy(lambda fleet: remove(fleet, "subtract")),
        "retrain": on_copy(lambda fleet: remove(fleet, "retrain")),
        "feddam": on_copy(lambda fleet: _forget_class(space, fleet)),
    }
    return {name: space.figures(name, arm) for name, arm in arms.items()}


def _forget_class(space: Workspace, fleet: Simulator) -> Figures:
    name, before = most_common_attack(space.dataset, space.split.coordinator), fleet.model
    figures = measures.removal(space, fleet, "feddam", lambda: fleet.forget_class(name))
    rest, test = fleet.model.classes.live, space.split.test
    old, new = (
        predictions_on(model, test).among(rest).accuracy() for model in (before, fleet.model)
    )
    figures |= {
        "rest_change": new - old,
        "class_accuracy": _unmasked_accuracy(space, fleet.model, name),
    }
    figures["trained_on"] = 100 * (fleet.train(_FURTHER_ROUNDS).state == "published")
    return figures | {"class_accuracy_later": _unmasked_accuracy(space, fleet.model, name)}


def _unmasked_accuracy(space: Workspace, model: Model, name: str) -> float:
    """Behind the mask it is zero by construction."""
    flows = space.split.test[space.split.test.labels == name]
    labels = predictions_on(model, flows).labels
    rows = Examples(model.encoder.encode(flows), labels, labels * 0 + 1)
    unmasked = Classes(model.classes.names, model.classes.benign)
    return Predictions.of(runtime_for(model.graphs), model.weights, rows, unmasked).accuracy()


def targets(trials: list[Trial]) -> list[Target]:
    found = []
    for data, group in by_data(trials).items():
        versus_retrain = {
            figure: paired(group, "subtract", "retrain", figure, combine)
            for figure, combine in (
                ("backdoor", operator.sub),
                ("macro_f1", operator.sub),
                ("megabytes", operator.truediv),
                ("device_steps", operator.truediv),
            )
        }
        gain = paired(group, "federated, poisoned", "coordinator alone", "macro_f1")
        found += [
            target(f"{data}: macro-F1, federated less coordinator alone", gain, ">", 0),
            target(
                f"{data}: backdoor success before, %",
                values(group, "federated, poisoned", "backdoor"),
                ">=",
                50,
            ),
            target(
                f"{data}: subtract deployed, %", values(group, "subtract", "by_method"), ">=", 100
            ),
            target(
                f"{data}: canaries passed, %",
                values(group, "subtract", "canaries passed"),
                ">=",
                100,
            ),
            target(
                f"{data}: backdoor success, subtract less retrain",
                versus_retrain["backdoor"],
                "<=",
                2,
            ),
            target(
                f"{data}: macro-F1, subtract less retrain", versus_retrain["macro_f1"], ">=", -1.5
            ),
            target(
                f"{data}: bytes, subtract over retrain", versus_retrain["megabytes"], "<=", 1 / 8
            ),
            target(
                f"{data}: device steps, subtract over retrain",
                versus_retrain["device_steps"],
                "<=",
                1 / 8,
            ),
            target(f"{data}: feddam deployed, %", values(group, "feddam", "by_method"), ">=", 100),
            target(
                f"{data}: class accuracy without the mask, %",
                values(group, "feddam", "class_accuracy"),
                "<=",
                1,
            ),
            target(
                f"{data}: accuracy on the rest, size of change",
                [abs(x) for x in values(group, "feddam", "rest_change")],
                "<=",
                1,
            ),
            target(
                f"{data}: further training released, %",
                values(group, "feddam", "trained_on"),
                ">=",
                100,
            ),
            target(
                f"{data}: class accuracy after it, without the mask, %",
                values(group, "feddam", "class_accuracy_later"),
                "<=",
                1,
            ),
        ]
    return found


def describe(trials: list[Trial], out: Path) -> str:
    columns = {
        "macro_f1": "Macro-F1",
        "false_alarms": "False alarms, %",
        "backdoor": "Backdoor, %",
        "canaries/z_after": "Canary z",
        "rest_change": "Accuracy on the rest, change",
        "megabytes": "MB",
        "device_steps": "Device steps",
        "seconds": "Seconds",
    }
    return "\n".join(
        f"## {data}\n\n{arms_table(group, group[0].arms, columns)}"
        for data, group in by_data(trials).items()
    )
