"""The head heat map, and trajectories against their tolerance."""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.results import Trial
from benchmarks.workspace import Figures

_TRAJECTORIES = ("BadUnlearn f = 0.2", "BadUnlearn f = 0.2, adaptive", "arfu")


def draw(data: str, trials: list[Trial], out: Path) -> list[Path]:
    paths, stem = [], re.sub(r"\W+", "-", data.lower())
    for name, plot in (("heads", _heads), ("trajectory", _trajectories)):
        figure = Figure(figsize=(8, 3.2), layout="constrained")
        plot(figure, trials)
        figure.suptitle(data, parse_math=False)
        paths.append(out / f"arfu-{stem}-{name}.png")
        figure.savefig(paths[-1], dpi=120)
    return paths


def _heads(figure: Figure, trials: list[Trial]) -> None:
    steered = [trial for trial in trials if "rate/0/0" in trial.arms["arfu"]]
    if not steered:
        return
    panels = figure.subplots(1, len(steered), sharey=True, squeeze=False)[0]
    for axes, trial in zip(panels, steered, strict=True):
        figures = trial.arms["arfu"]
        blocks = len([key for key in figures if re.fullmatch(r"rate/\d+/0", key)])
        rates = np.reshape(_series(figures, "rate/"), (blocks, -1))
        image = axes.imshow(rates, vmin=0, vmax=1, cmap="viridis")
        axes.set(title=f"fold {trial.fold}", xlabel="head")
        axes.set(xticks=range(rates.shape[1]), yticks=range(blocks))
    panels[0].set_ylabel("block")
    label = "Learning rate of each head, as a share of the full one"
    figure.colorbar(image, ax=panels, location="bottom", shrink=0.6, label=label)


def _trajectories(figure: Figure, trials: list[Trial]) -> None:
    axes = figure.subplots()
    for colour, arm in enumerate(_TRAJECTORIES):
        for number, trial in enumerate(trials):
            series = _series(trial.arms[arm], "deviation/")
            label = None if number else "honest" if arm == "arfu" else arm
            axes.plot(range(1, len(series) + 1), series, f"C{colour}", alpha=0.6, label=label)
    axes.axhline(1, color="black", linestyle="--", label="tolerance")
    axes.set(xlabel="round", ylabel="deviation over tolerance", yscale="log")
    axes.locator_params(axis="x", integer=True)
    axes.legend(loc="upper left")


def _series(figures: Figures, prefix: str) -> list[float]:
    return [value for key, value in figures.items() if key.startswith(prefix)]
