"""Where the public data sets are looked for."""

import os
from pathlib import Path

UNSW_NB15, RT_IOT2022 = "unsw-nb15.csv.gz", "rt-iot2022.csv.gz"
CIFAR_100 = "cifar100-subset.npz"


def data_file(name: str) -> Path:
    return Path(os.environ.get("RESCIND_DATA", "../shared/data")) / name
