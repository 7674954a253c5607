"""What findings cost: a year through one `run --follow`, and their share of `detect`'s time."""

import gzip
import json
import random
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import board
from benchmarks.live import live
from benchmarks.processes import Process, peak_memory, python
from benchmarks.simulator import Simulator
from benchmarks.suites.days import logs
from benchmarks.suites.device import race
from benchmarks.workspace import Figures, Workspace
from coordinator.store.records import Run
from edge_sdk.store import sample
from edge_sdk.store.folder import DeviceStore
from edge_sdk.store.site_model import site_model
from protocol.errors import RescindError

_SITE, _INFECTED = "ctu-normal-43", "malware-34-1"
_DAYS, _FLOWS_A_DAY, _DAYS_A_RUN = 365, 2400, 7
_VARIED = ("duration", "orig_ip_bytes", "resp_ip_bytes")


def year(space: Workspace, trained: Path) -> Figures:
    """A gateway with labelled attacks follows a site's flows, and the fleet trains each week."""
    sites = _required(space)
    attacks = sites[_INFECTED].flows[sites[_INFECTED].is_attack]

    def keep_one(fleet: Simulator) -> None:
        fleet.forget([_SITE, _INFECTED])
        fleet.join("gateway", attacks)
        fleet.train()

    origin, figures = space.stage("year", trained, keep_one), dict[str, float]()
    for other in (each for each in origin.glob("devices/*") if each.name != "gateway"):
        other.rename(origin / f"offline-{other.name}")
    with live(space, origin) as fleet:
        folder, log = fleet.folder / "devices/gateway", fleet.folder / "conn.log"
        fleet.agents["gateway"].close()
        options = "--follow", log, "--output", fleet.folder / "findings.json", "--dir", folder
        with closing(Process(python("edge_sdk", "run", *options))) as service:
            fleet.agents["gateway"], store = service, DeviceStore(folder)
            for day, lines in enumerate(_days(space), 1):
                with log.open("a") as file:
                    file.writelines(lines)
                if day % _DAYS_A_RUN == 0 or day == _DAYS:
                    fleet.work_until(partial(_has_read, store, day))
                    number = fleet.store.runs.next_number()
                    fleet.store.runs[number] = Run(number, 1, from_scratch=False)
                    fleet.work_until(lambda: not fleet.store.runs.unfinished())
                if day in (_DAYS_A_RUN * 13, _DAYS):
                    figures |= _footprint(store, "year" if day == _DAYS else "quarter")
            figures["peak MiB"] = peak_memory(service.running.pid)
        found = map(json.loads, (fleet.folder / "findings.json").read_text().splitlines())
        model = store.model() or fleet.store.model
        _, given = site_model(store, model).verdicts(attacks)
        held = store.rows.counts(len(model.classes.names), training_only=False)
        store.database.close()
        return figures | {
            "findings": len({each["id"] for each in found}),
            "runs published": sum(run.state == "published" for run in fleet.store.runs.values()),
            "attacks held": 100 * (sum(held) - held[model.classes.benign[0]]) / len(attacks),
            "attacks caught": 100 * np.isin(given, model.classes.benign, invert=True).mean(),
        }


def speed(space: Workspace, trained: Path) -> Figures:
    """On a log that is full of attacks, and on one that has none."""
    _required(space)
    figures = dict[str, float]()
    with space.scratch(trained) as copy:
        for name, site in (("attacks", _INFECTED), ("quiet", _SITE)):
            device, log = copy / "devices" / site, copy / f"{name}.log"
            if name == "attacks":
                race.unlabelled_log(race.zeek_logs(), log, race.FLOWS)
            else:
                days = zip(range(race.FLOWS // _FLOWS_A_DAY), _days(space), strict=False)
                log.write_text("".join(line for _, lines in days for line in lines))
            detect = partial(board.spend, board.CLI, "detect", log, "--dir", device)
            turns = [
                (race.seconds(detect), race.seconds(partial(detect, "--findings")))
                for _ in range(3)
            ]
            figures[name] = float(np.median([plain / findings for plain, findings in turns]))
    return figures


def _required(space: Workspace) -> dict[str, logs.Log]:
    if not {_SITE, _INFECTED} <= (sites := logs.labelled(space.data)).keys():
        raise RescindError(f"it takes the logs {_SITE} and {_INFECTED}")
    return sites


def _days(space: Workspace) -> Iterator[list[str]]:
    """The site's benign flows over and over, with sizes and durations that vary by a tenth."""
    text = gzip.decompress((space.data / f"{_SITE}.conn.log.gz").read_bytes()).decode()
    table = [line.split("\t") for line in text.splitlines()]
    fields = next(row[1:] for row in table if row[0] == "#fields")
    label, varied = fields.index("label"), list(map(fields.index, _VARIED))
    rows = [row[:label] for row in table if row[label : label + 1] == [logs.BENIGN]]
    dice, start = random.Random(space.seed), time.time() - (_DAYS + 1) * 86_400
    lines = ["#separator \\x09\n", "\t".join(["#fields", *fields[:label]]) + "\n"]
    for day in range(_DAYS):
        for number, row in enumerate(map(list, dice.choices(rows, k=_FLOWS_A_DAY))):
            row[0] = f"{start + 86_400 * (day + number / _FLOWS_A_DAY):.6f}"
            for column in (column for column in varied if row[column] != "-"):
                value = float(row[column]) * dice.uniform(0.9, 1.1)
                row[column] = f"{value:.6f}" if column == varied[0] else f"{value:.0f}"
            lines.append("\t".join(row) + "\n")
        yield lines
        lines = []


def _has_read(store: DeviceStore, day: int) -> bool:
    return sample.state(store).admissions >= day - 1


def _footprint(store: DeviceStore, when: str) -> Figures:
    size = sum(file.stat().st_size for file in store.folder.rglob("*") if file.is_file())
    ((rows,),) = store.database.execute("SELECT count(*) FROM rows")
    return {f"rows after a {when}": rows, f"MiB on disk after a {when}": size / 2**20}
