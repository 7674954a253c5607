"""Each paper's tables, with its own figure in brackets after ours."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.results import (
    Target,
    Trial,
    by_data,
    markdown_table,
    mean_cell,
    paired,
    target,
    values,
)
from benchmarks.suites.paper import momenta
from benchmarks.suites.paper.withdrawals import (
    ATTACKED,
    ATTACKS,
    BEFORE,
    EVERY_DEVICE,
    HONEST,
    IN_TURN,
    OURS,
    PUBLISHED,
    RETRAIN,
    THREE,
)

Printed = Mapping[str, Sequence[float | None]]  # by arm, the paper's figure for each column
_FIGURES = {
    "macro_f1": "Macro-F1",
    "rare_recall": "Rare recall",
    "false_alarms": "False alarms",
    "membership": "Membership",
}
_ONE_LEAVES: Printed = {
    BEFORE: (),
    RETRAIN: (87.3, 78.4, 3.1),
    "PGA": (76.2, 34.7, 6.8, 8.9),
    "FUSED": (82.4, 51.5, 5.3, 4.7),
    "USP": (81.9, 53.1, 5.1, 5.2),
    "FedSweep": (83.7, 61.4, 4.9, 3.8),
    PUBLISHED: (87.1, 77.6, 3.4, 2.4),
    OURS: (),
}
_SUCCESS: Printed = {
    "PGA": (88.4, 91.2),
    "FUSED": (72.1, 79.6),
    "FedSweep": (38.9, 43.1),
    "UnlearnGuard": (31.4, 36.2),
    PUBLISHED: (8.2, 9.7),
    OURS: (),
}
_INTEGRITY: Printed = dict.fromkeys(_SUCCESS, (0.0, 0.0)) | {
    "UnlearnGuard": (67.3, 63.1),
    PUBLISHED: (93.6, 91.3),
    OURS: (),
}
_THREE_LEAVE: Printed = {
    f"{THREE}, {RETRAIN}": (87.3, 78.4),
    f"{THREE}, PGA": (71.3, 28.1, None, 9.4, 29.7),
    f"{THREE}, {IN_TURN}": (84.9, 64.2, None, 2.6, 83.5),
    f"{THREE}, {OURS}": (86.9, 74.8, None, 2.3, 47.4),
}
_CLOSE = 3  # points of attack success over retraining's
_DEPARTURES = """\
## Departures from ARFU-IDS

- The data is the file that was given. The paper has all 2.54 million records of UNSW-NB15.
- The split is by class and at random, with equal rows on one side. The paper's is by time.
- Half of the coordinator's 10% train the base, and the other half validate.
- The model is `edge` on a CPU. With cuda it is the paper's, for 20 rounds of 20 steps. Both train
  as Rescind does, with Adam. The paper has 100 rounds of five epochs of SGD.
- `arfu` is the default profile, and its figures are of the model that was deployed, by whichever
  method. The published profile is deployed whatever its own checks say.
- The baselines are our own implementations, and USP and FedSweep are adapted to this model.
- Membership is LiRA with 4 shadow models, not 128, on the first leaver's rows.
- The malicious devices are those with most attack rows. Each attack has its own columns.
- Integrity counts a trial whose attack success is within 3 points of retraining's. The paper
  also asks that the method's own check passed.
- Seconds are processor time, of the whole fleet.
"""
_FEDDAM = """\
The paper reports 7 to 9 points of retain accuracy over FedAU on CIFAR-100. Departures: the data is
the file that was given; on a CPU the backbone is pretrained and frozen; the devices train with
Adam; the strength is chosen on the coordinator's rows; FUSED and FedEraser are not run.
"""


def targets(trials: list[Trial]) -> list[Target]:
    honest = _among(trials, HONEST)
    served = values(honest, EVERY_DEVICE, "by_method")
    gaps = (paired(honest, OURS, RETRAIN, figure) for figure in ("macro_f1", "rare_recall"))
    return [
        target("honest withdrawals that arfu serves by itself, %", served, ">=", 90),
        target("macro-F1 less retraining's", next(gaps), ">=", -1),
        target("rare recall less retraining's", next(gaps), ">=", -2),
        *(
            target(f"{attack}, {f}: success less retraining's", excess, "<=", _CLOSE)
            for attack in ATTACKS
            for f in ATTACKED
            for excess in [_excess(_among(trials, f), attack, OURS)]
        ),
    ]


def describe(trials: list[Trial], out: Path) -> str:
    page = []
    if honest := _among(trials, HONEST):
        gaps = (
            [arm, _cell(paired(honest, arm, RETRAIN, "macro_f1"), printed, 0)]
            for arm, printed in ((PUBLISHED, [-0.2]), (OURS, []))
        )
        concurrent = _FIGURES | {"seconds": "Seconds", "by_method": "By arfu, %"}
        page += [
            "In percent, with the paper's figure in brackets.\n",
            "## ARFU-IDS, tables 9, 12 and 13: one device leaves\n",
            _table(honest, _ONE_LEAVES, _FIGURES),
            markdown_table(["", "Macro-F1 less retraining's"], gaps),
            "## Table 14: attack success\n",
            _attack_table(trials, integrity=False),
            "## Table 15: execution integrity\n",
            _attack_table(trials, integrity=True),
            "## Table 16: three devices leave\n",
            _table(honest, _THREE_LEAVE, concurrent),
            _DEPARTURES,
        ]
    for data, group in by_data(t for t in trials if momenta.FEDAU in t.arms).items():
        page += [f"## FedDAM, table 1: {data}\n", _feddam_table(group), _FEDDAM]
    return "\n".join(page)


def _among(trials: list[Trial], fraction: str) -> list[Trial]:
    return [trial for trial in trials if trial.data.endswith(fraction)]


def _excess(trials: list[Trial], attack: str, arm: str) -> list[float]:
    return paired(trials, f"{attack}, {arm}", RETRAIN, attack)


def _cell(found: list[float], printed: Sequence[float | None], place: int) -> str:
    theirs = printed[place] if place < len(printed) else None
    return mean_cell(found) if theirs is None else f"{mean_cell(found)} ({theirs})"


def _table(trials: list[Trial], printed: Printed, columns: Mapping[str, str]) -> str:
    rows = (
        [
            arm.removeprefix(f"{THREE}, "),
            *(_cell(values(trials, arm, key), theirs, place) for place, key in enumerate(columns)),
        ]
        for arm, theirs in printed.items()
    )
    return markdown_table(["", *columns.values()], rows)


def _attack_table(trials: list[Trial], *, integrity: bool) -> str:
    """The paper has one figure for both attacks."""
    columns = [(attack, f) for attack in ATTACKS for f in ATTACKED]

    def cell(arm: str, theirs: Sequence[float | None], attack: str, f: str) -> str:
        group = _among(trials, f)
        if arm in (BEFORE, RETRAIN):
            return mean_cell(values(group, arm, attack))
        found = values(group, f"{attack}, {arm}", attack)
        if integrity:
            kept = [excess <= _CLOSE for excess in _excess(group, attack, arm)]
            found = [100 * sum(kept) / len(kept)] if kept else []
        return _cell(found, theirs, ATTACKED.index(f))

    printed = _INTEGRITY if integrity else {BEFORE: (), RETRAIN: (), **_SUCCESS}
    rows = ([arm, *(cell(arm, theirs, *at) for at in columns)] for arm, theirs in printed.items())
    return markdown_table(["", *map(", ".join, columns)], rows)


def _feddam_table(trials: list[Trial]) -> str:
    columns = ("qualified", "forget_accuracy", "retain_accuracy")
    rows = (
        [
            arm,
            *(mean_cell(values(trials, arm, key)) for key in columns),
            mean_cell(paired(trials, arm, momenta.FEDAU, "retain_accuracy"), 2),
        ]
        for arm in trials[0].arms
    )
    header = ["", "Forgets enough, %", "Forget accuracy", "Retain accuracy", "less FedAU's"]
    return markdown_table(header, rows)
