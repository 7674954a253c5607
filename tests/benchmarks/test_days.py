"""The `days` suite on made-up logs: a site is judged on a half that it never stored."""

import gzip
import json

from benchmarks.suites import days
from benchmarks.suites.days import logs
from benchmarks.workspace import Workspace
from tests.coordinator.probes import small_forests
from tests.sensors import connections


def test_a_new_site_catches_what_another_has_taught(tmp_path):
    (folder := tmp_path / "days").mkdir()
    for name, first in (("one", 0), ("two", 1000)):
        kinds = [(kind, connections(40, kind, first=first)) for kind in ("Benign", "Scan")]
        lines = [
            json.dumps(json.loads(flows[n].json()) | {"ts": 1.7e9 + 600 * n, "label": kind})
            for n in range(40)
            for kind, flows in kinds
        ]
        (folder / f"{name}.json.gz").write_bytes(gzip.compress("\n".join(lines).encode()))

    with small_forests():
        found = days.measure(Workspace(folder, 1, tmp_path))

    assert [len(half.flows) for half in logs.labelled(folder)["one"].halves] == [40, 40]
    for detector in (days.FOREST, days.POOLED):
        figures = found[f"{detector}, {days.NEW}"]
        assert figures["least caught"] >= 90
        assert figures["most false"] == 0
