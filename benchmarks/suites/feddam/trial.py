"""One backbone's requests: classes, a device and some of its rows, each under every arm."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import cache, partial
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from benchmarks.simulator import Simulator
from benchmarks.suites.feddam import wire
from benchmarks.suites.feddam.arms import ABLATIONS, ARMS, DEFAULT, PUBLISHED, Arm
from benchmarks.suites.feddam.scene import Judge, Scene
from benchmarks.suites.sites.quality import train_and_promote
from benchmarks.workspace import Figures, Workspace, model_of
from coordinator.unlearning.feddam.profiles import CALIBRATED
from protocol.model.encoder import Flows

MAIN_SKEW = 0.3  # of the image splits, the one on which the paper runs its further studies
_ROWS_SHARE = 0.01
_FEW_ARMS = {name: ARMS[name] for name in (DEFAULT, PUBLISHED, "unified")}


def measure(space: Workspace) -> dict[str, Figures]:
    """Keys are `group/request/arm`."""
    trial = _Trial(space)
    classes, is_images = trial.classes(), bool(space.dataset.schema.shape)
    is_main = is_images and space.skew == MAIN_SKEW
    for name in classes:
        arms = ARMS | ABLATIONS if is_main else ARMS if is_images else _FEW_ARMS
        trial.forget_class(name, arms, retrain=is_main)
    if is_main or not is_images:
        trial.forget_device()
    if is_main:
        trial.count_bytes(classes[0])
    return trial.found


class _Trial:
    def __init__(self, space: Workspace) -> None:
        self.space, self.found = space, dict[str, Figures]()
        self.trained = space.stage("trained", space.joined(), train_and_promote)
        self.model = model_of(self.trained)
        self.held = Flows.concatenate(space.split.devices)

    def classes(self) -> list[str]:
        """A detector's every attack, the most common first, or else one class at random."""
        classes, own = self.model.classes, self.space.split.coordinator.labels
        if not classes.benign:
            random = np.random.default_rng([self.space.seed, round(100 * self.space.skew)])
            return [classes.names[random.integers(len(classes.names))]]
        attacks = [n for i, n in enumerate(classes.names) if i not in classes.benign]
        tested = set(self.space.split.test.labels) & set(self.held.labels)
        return sorted((n for n in attacks if n in tested), key=lambda name: -(own == name).sum())

    def forget_class(self, name: str, arms: Mapping[str, Arm], retrain: bool) -> None:
        label, rows = self.model.classes.names.index(name), self.held[self.held.labels == name]
        key, judge = f"classes/{label}", Judge(self.space, self.model, rows, label)
        if retrain:
            clean = self.space.stage(
                "without the class", self.trained, lambda f: f.forget_class(name, method="retrain")
            )
            self._note(f"{key}/retrain", Judge(self.space, model_of(clean), rows, label).figures)
        self._note(f"{key}/masking", partial(judge.figures, mask=True))
        self._play(
            key, judge, arms, lambda f: f.intake.forget_class(name, method="auto", strict=False)
        )

    def forget_device(self) -> None:
        """The largest leaves, or withdraws 1% of the fleet's rows. One retraining serves both."""
        name, rows = max(self.space.rows.items(), key=lambda item: len(item[1]))
        order = np.random.default_rng(self.space.seed).permutation(len(rows))
        some = rows[order[: round(_ROWS_SHARE * len(self.held))]]
        clean = self.space.stage(
            "without the device", self.trained, lambda f: f.forget([name], method="retrain")
        )
        for group, gone in (("device", None), ("rows", some)):
            judge = partial(Judge, self.space, forgotten=rows if gone is None else gone, label=None)
            self._note(f"{group}/0/retrain", judge(model_of(clean)).figures)
            ask = partial(Simulator.ask_to_withdraw, name=name, rows=gone)
            self._play(f"{group}/0", judge(self.model), _FEW_ARMS, ask)

    def count_bytes(self, name: str) -> None:
        label = self.model.classes.names.index(name)
        chosen = self.found[f"classes/{label}/{DEFAULT}"]["strength"]
        one_run = replace(CALIBRATED, class_strengths=(chosen,))
        for arm, profile in (("whole request", CALIBRATED), ("one run", one_run)):
            self._note(
                f"wire/0/{arm}", partial(wire.measure, self.space, self.trained, name, profile)
            )

    def _play(
        self, key: str, judge: Judge, arms: Mapping[str, Arm], ask: Callable[[Simulator], int]
    ) -> None:
        self._note(f"{key}/before", judge.figures)
        with ExitStack() as stack:

            @cache
            def scene() -> Scene:
                copy: Path = stack.enter_context(self.space.scratch(self.trained))
                fleet = stack.enter_context(closing(Simulator(copy, self.space.seed)))
                return Scene(fleet, judge, ask)

            for name, arm in arms.items():
                self._note(f"{key}/{name}", partial(lambda arm: scene().play(arm), arm))

    def _note(self, key: str, take: Callable[[], Figures]) -> None:
        self.found[key] = self.space.figures(key.replace("/", " - "), take)
