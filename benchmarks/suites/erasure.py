"""`erasure`: are just those flows gone that a plain search of the files finds? At what cost?"""

import gzip
import ipaddress
import itertools
import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from benchmarks.results import Target, Trial, markdown_table, target
from benchmarks.simulator import Simulator
from benchmarks.suites.sites.splits import TON_IOT
from benchmarks.workspace import Figures, Workspace
from coordinator import Coordinator
from coordinator.data.dataset import flow_files, load_dataset, without_rows
from edge_sdk import Device
from edge_sdk.common.readers.flows import Batch
from edge_sdk.store import erasing
from edge_sdk.store.folder import DATABASE, DeviceStore
from protocol.errors import InvalidInput
from protocol.origins import Clock
from protocol.receipts.selector import Selector, order_and_statement

IOT_23_LOGS = "formats/iot23-logs"
DATA = (TON_IOT, IOT_23_LOGS)
SEEDS = (1,)
_MILLION = 1_000_000
_NOT_FEATURES = ["site", "src_ip", "dst_ip", "src_port", "label"]
_NEVER = {
    "miscounted": "flows by which the receipt and a plain search differ",
    "wrong_rows": "stored rows that differ from those of a fleet that never had the flows",
    "other_model": "forests that differ from that fleet's",
    "traces": "folders that hold the address",
}


class Log(NamedTuple):
    heading: str
    lines: list[str]


@dataclass(frozen=True)
class Asked:
    files: str = ""  # a word in their names; a fleet reads logs of one form
    address: str = ""
    since: float = 0.0
    until: float = 0.0

    def matches(self, line: str) -> bool:
        """On the text itself, with none of Rescind's readers."""
        cells = re.split("[,|\t]", line)
        if self.address:  # TON_IoT's first cell is the site
            return self.address in cells[1:5]
        return self.since <= float(cells[0]) < self.until


def workspaces(space: Workspace, first_seed: bool) -> list[Workspace]:
    if space.data.name not in (Path(name).name for name in DATA):
        raise InvalidInput(f"this suite runs on {' and '.join(DATA)}")
    return [space]


def measure(space: Workspace) -> dict[str, Figures]:
    if not space.data.is_dir():
        host = Asked(address="192.168.1.193")
        return {"an address": space.figures("an address", partial(_erase, space, host))}
    arms: dict[str, Callable[[], Figures]] = {
        "Zeek logs, an address": partial(_erase, space, Asked("log", "185.244.25.235")),
        "Zeek logs, a period": partial(_erase, space, Asked("log", "", 1.54542e9, 1.54544e9)),
        "CSV files, an address": partial(_erase, space, Asked("csv", "192.168.100.1")),
        "CSV files, a period": partial(_erase, space, Asked("csv", "", 1.5385e9, 1.53858e9)),
        "cost": partial(_cost, space),
        "10,000 erased addresses": partial(_barred, space),
    }
    return {name: space.figures(name, arm) for name, arm in arms.items()}


def targets(trials: list[Trial]) -> list[Target]:
    def each(figure: str) -> list[float]:
        return [arm[figure] for trial in trials for arm in trial.arms.values() if figure in arm]

    return [
        *(target(name, [sum(each(figure))], "<=", 0) for figure, name in _NEVER.items()),
        target("share of `add`'s speed that origins cost", each("speed_lost"), "<=", 0.2),
        target("bytes that they cost a flow", each("bytes"), "<=", 64),
        target("time to find an address, over the time to add", each("finding"), "<=", 0.1),
        *(
            target(f"share of `{command}`'s speed that erasures leave", each(command), ">=", 0.8)
            for command in ("add", "detect")
        ),
    ]


def describe(trials: list[Trial], out: Path) -> str:
    rows = (
        [trial.data, name, ", ".join(f"{key} {value:.6g}" for key, value in arm.items())]
        for trial in trials
        for name, arm in trial.arms.items()
    )
    return markdown_table(["Data", "Arm", "Figures"], rows)


def _erase(space: Workspace, asked: Asked) -> Figures:
    logs = dict(_logs(files := _files(space, asked)))
    kept = {n: Log(h, [x for x in lines if not asked.matches(x)]) for n, (h, lines) in logs.items()}
    flows = sum(len(logs[name].lines) - len(kept[name].lines) for name in logs)
    since, until = (_moment(each) for each in (asked.since, asked.until))
    with (
        space.scratch(space.built("empty", Path.mkdir)) as root,
        closing(_trained(space, root / "had", files, logs)) as fleet,
        closing(_trained(space, root / "never", files, kept)) as clean,
    ):
        held, operator = _holders(fleet, asked.address), Coordinator(fleet.store.folder)
        operator.erase(
            [asked.address] if asked.address else [], since=since, until=until, wait=False
        )
        fleet.settle()
        (request,) = operator.requests()
        erased = request.removal and request.removal.erased
        return {
            "flows": flows,
            "sites": len(request.subjects),
            "miscounted": abs(erased.found.flows - flows) + erased.found.unsearched
            if erased
            else flows,
            "wrong_rows": len(_stored(fleet) ^ _stored(clean)),
            "other_model": fleet.model.digest != clean.model.digest,
            "holders_before": held,
            "traces": _holders(fleet, asked.address)
            - _holders(clean, asked.address, as_text=False),
        }


def _files(space: Workspace, asked: Asked) -> list[Path]:
    return [file for file in flow_files([space.data]) if asked.files in file.name]


def _logs(files: list[Path]) -> Iterator[tuple[str, Log]]:
    for number, file in enumerate(files):
        lines = gzip.decompress(file.read_bytes()).decode().splitlines(keepends=True)
        top = [line for line in lines[:10] if line.startswith("#")] or lines[:1]
        lines = [line for line in lines[len(top) :] if not line.startswith("#")]
        sites = {line.partition(",")[0] for line in lines} if len(files) == 1 else {""}
        for place, site in enumerate(sorted(sites)):
            own = [line for line in lines if line.startswith(f"{site}," if site else "")]
            yield f"site-{number}-{place}", Log("".join(top), own)


def _trained(space: Workspace, folder: Path, files: list[Path], logs: dict[str, Log]) -> Simulator:
    if space.data.is_dir():
        dataset = load_dataset(files)
    else:
        dataset = load_dataset(space.data, label="type", drop=_NOT_FEATURES)
    nothing = dataset.flows[:0]
    fleet = Simulator.create(folder, replace(dataset, flows=nothing), space.seed, model="forest")
    for name, log in logs.items():
        fleet.join(name, nothing)
        (file := folder.with_name("site.log")).write_text(log.heading + "".join(log.lines))
        if log.lines:
            Device(fleet.devices[name].folder).add(file)
    fleet.train()
    return fleet


def _stored(fleet: Simulator) -> set[tuple[object, ...]]:
    queries = "SELECT digest, label, copies FROM rows", "SELECT * FROM places"
    tables = ((n, d.database.execute(q)) for n, d in fleet.devices.items() for q in queries)
    return {(name, *row) for name, table in tables for row in table}


def _holders(fleet: Simulator, address: str, *, as_text: bool = True) -> int:
    """Four bytes also turn up by chance, as the fleet that never had the address shows."""
    if not address:
        return 0
    spellings = [ipaddress.ip_address(address).packed, *([address.encode()] if as_text else [])]
    return sum(
        any(
            each in path.read_bytes()
            for path in folder.rglob("*")
            if path.is_file()
            for each in spellings
        )
        for folder in (fleet.store.folder, *(device.folder for device in fleet.devices.values()))
    )


def _moment(seconds: float) -> datetime | None:
    return datetime.fromtimestamp(seconds, timezone.utc) if seconds else None


def _cost(space: Workspace) -> Figures:
    """Processor seconds for a million distinct flows in a Zeek log, a tenth to new hosts."""
    with space.scratch(space.built("empty", Path.mkdir)) as root:
        _write_zeek_log(log := root / "conn.log", random.Random(space.seed))
        dataset = without_rows(["Attack"])
        with closing(Simulator.create(root, dataset, space.seed, model="forest")) as fleet:
            for name in ("with", "without"):
                fleet.join(name, dataset.flows)
            with_origins, without = fleet.devices["with"], fleet.devices["without"]
            adding = _timed(partial(Device(with_origins.folder).add, log, label="Benign"))
            with patch.object(Batch, "with_origins", lambda batch: batch.flows):  # not even read
                plain = _timed(partial(Device(without.folder).add, log, label="Benign"))
            finding = _timed(
                partial(
                    erasing.search,
                    with_origins,
                    Selector.of(bytes(16), ["10.0.0.66"]),
                    Clock.here(),
                )
            )
            return {
                "adding_seconds": adding,
                "speed_lost": 1 - plain / adding,
                "bytes": (_size(with_origins) - _size(without)) / _MILLION,
                "finding": finding / adding,
            }


def _barred(space: Workspace) -> Figures:
    """A hundred erasures keep a hundred addresses out each, so no flow is spared by its time."""
    with space.scratch(space.built("empty", Path.mkdir)) as root:
        _write_zeek_log(log := root / "conn.log", random.Random(space.seed), _MILLION // 10)
        dataset, turns = without_rows(["Attack"]), range(3)
        with closing(Simulator.create(root, dataset, space.seed, model="forest")) as fleet:
            for name in (f"{kind}{turn}" for kind in ("barred", "free") for turn in turns):
                fleet.join(name, dataset.flows)
            fleet.settle()
            for turn, block in itertools.product(turns, range(100)):
                store, hosts = (
                    fleet.devices[f"barred{turn}"],
                    [f"10.9.{block}.{n}" for n in range(100)],
                )
                select = partial(Selector.of, addresses=hosts, keep_out=True)
                order, _ = order_and_statement(select, b"a fleet", block.to_bytes(16, "big"))
                erasing.erase(store, order, Clock.here())

            def seconds(name: str) -> np.ndarray:
                device = Device(fleet.devices[name].folder)
                detect = _timed(lambda: sum(1 for _ in device.detect(log, keep_benign=True)))
                return np.array([detect, _timed(partial(device.add, log, label="Benign"))])

            shares = [seconds(f"free{turn}") / seconds(f"barred{turn}") for turn in turns]
            return dict(zip(("detect", "add"), np.median(shares, axis=0).tolist(), strict=True))


def _write_zeek_log(path: Path, dice: random.Random, flows: int = _MILLION) -> None:
    fields = "ts id.orig_h id.orig_p id.resp_h id.resp_p proto service conn_state duration"
    fields += " history orig_bytes resp_bytes orig_pkts orig_ip_bytes resp_pkts resp_ip_bytes"
    with open(path, "w") as file:
        print("#fields", *fields.split(), sep="\t", file=file)
        for number in range(flows):
            source = f"10.0.0.{dice.randrange(250)}"
            peer = ipaddress.ip_address(2**31 + dice.randrange(10**9 if number % 10 == 0 else 2000))
            sizes = 0, 0, 5, dice.randrange(10**5), 4, dice.randrange(10**5)
            cells = (
                f"{1.7e9 + number / 7:.6f}",
                source,
                40_000,
                peer,
                443,
                "tcp",
                "ssl",
                "SF",
                1.5,
                "ShAFf",
            )
            print(*cells, *sizes, sep="\t", file=file)


def _timed(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def _size(store: DeviceStore) -> int:
    store.database.scrub(rebuild=False)
    return (store.folder / DATABASE).stat().st_size
