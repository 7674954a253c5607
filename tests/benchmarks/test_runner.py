"""Suites on a cluster, interrupted, and short of a file or a peer."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest
from distributed import LocalCluster, get_worker

from benchmarks.results import Trial, target, values
from benchmarks.runner import run_suite
from benchmarks.suites import wire
from benchmarks.suites.wire import flower, links
from benchmarks.workspace import Workspace
from coordinator.data.dataset import write_flows
from protocol.errors import RescindError
from tests.support import DATASET, SPLIT


@pytest.fixture
def counting(monkeypatch, tmp_path):
    """Runs a suite that counts rows on a worker, and gives its report and the seeds that ran."""
    file, ran = write_flows(tmp_path / "flows.csv", DATASET.schema, SPLIT.coordinator), []

    def count(space):
        assert get_worker()
        ran.append(space.seed)
        return {"rows": len(space.dataset.flows)}

    suite = SimpleNamespace(
        workspaces=lambda space, first_seed: [space],
        measure=lambda space: {"all": space.figures("all", partial(count, space))},
        targets=lambda trials: [target("rows", values(trials, "all", "rows"), ">", 0)],
        describe=lambda trials, out: "",
    )
    monkeypatch.setitem(sys.modules, "benchmarks.suites.counting", suite)

    def run(seeds, *more_files, threads=1):
        with LocalCluster(
            n_workers=2, threads_per_worker=threads, processes=False, protocol="tcp",
            host="127.0.0.1", dashboard_address="127.0.0.1:0",
        ) as cluster:  # fmt: skip
            files = [file, *more_files]
            return run_suite("counting", files, seeds, tmp_path, 1, cluster.scheduler_address), ran

    return run


def test_a_cluster_runs_only_the_trials_that_are_left(counting):
    counting([1])

    report, ran = counting([1, 2, 3])

    assert sorted(ran) == report.seeds == [1, 2, 3]
    assert values(report.trials, "all", "rows") == [len(SPLIT.coordinator)] * 3


def test_workers_with_several_threads_are_refused(counting):
    with pytest.raises(RescindError, match="--nthreads 1"):
        counting([1], threads=2)


def test_a_missing_file_is_not_measured(counting, tmp_path):
    report, _ = counting([1], tmp_path / "gone.csv")

    assert [each.met for each in report.targets] == [True, False]
    assert "| gone.csv: no such file | not measured |" in (tmp_path / "counting.md").read_text()


def test_a_missing_peer_is_not_measured_and_is_tried_again(monkeypatch, tmp_path):
    monkeypatch.delenv("RESCIND_FLOWER", raising=False)
    space = Workspace(tmp_path / "flows.csv", 1, tmp_path)

    theirs = space.figures("peer", partial(flower.rounds, flower.INT8, links.LOOPBACK, 1290))

    arms = {f"loopback, {wire.SMALL}, {wire.OURS}": {"p50": 1}}
    arms[f"loopback, {wire.SMALL}, {flower.INT8}"] = theirs
    beside = [t for t in wire.targets([Trial("flows", 1, arms)]) if "Flower" in t.name]
    assert [(each.value, each.met) for each in beside] == [(None, False)] * 5
    assert space.figures("peer", lambda: {"p50": 2}) == {"p50": 2}
