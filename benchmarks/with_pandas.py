"""`detect` as one would write it with pandas and LightGBM. It imports nothing of Rescind."""

import json
import sys
from pathlib import Path
from typing import Any

import lightgbm
import pandas as pd

_ZEEK_NUMBERS = [
    "id.resp_p",
    "duration",
    "orig_pkts",
    "orig_ip_bytes",
    "resp_pkts",
    "resp_ip_bytes",
]
_ZEEK_WORDS = ["proto", "service", "history"]
_ZEEK_ORIGIN = ["ts", "uid", "id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p"]


def read(file: Path, words: list[str]) -> tuple[Any, Any]:
    """The features, and what an alert should say of each flow. A log's fields stay as they are."""
    if file.suffix == ".csv":
        table = pd.read_csv(file, dtype=dict.fromkeys(words, "category"))
        return table.iloc[:, :-1], table[[]]
    with open(file) as lines:
        fields = next(line for line in lines if line.startswith("#fields")).split()[1:]
    table = pd.read_csv(
        file, sep="\t", comment="#", names=fields, na_values="-",
        usecols=[*_ZEEK_NUMBERS, *_ZEEK_WORDS, *_ZEEK_ORIGIN[:-1]],
        dtype=dict.fromkeys(_ZEEK_WORDS, "category"),
    )  # fmt: skip
    return table[_ZEEK_NUMBERS + _ZEEK_WORDS], table[_ZEEK_ORIGIN]


def detect(file: Path, model: Path) -> None:
    """The model tells attacks from benign flows, and names no class."""
    known = json.loads(model.read_text())
    features, alerts = read(file, known["words"])
    scores = lightgbm.Booster(model_str=known["booster"]).predict(features, num_threads=1)
    alerts = alerts.assign(line=alerts.index, score=scores)
    alerts[alerts["score"] > 0.5].to_json(sys.stdout, orient="records", lines=True)
