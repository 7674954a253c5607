"""`days`: attacks caught and false alerts a day on real sensors' logs, also at sites that are new.

Each site is left out of the fleet in turn, while the others hold their whole logs. It stores flows
of its first half, and is watched in its second.
"""

import operator
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import pooled, results
from benchmarks.results import Target, Trial
from benchmarks.simulator import Simulator
from benchmarks.suites.days import findings, logs, service
from benchmarks.suites.days.logs import BENIGN, DATASET, Log
from benchmarks.suites.sites.quality import train_and_promote
from benchmarks.workspace import Figures, Workspace, model_of
from coordinator.data.encoder import fit_encoder
from coordinator.store.own_rows import OwnRows
from edge_sdk.common.learning.inference import verdicts
from edge_sdk.store.site_model import site_model
from protocol.arrays import Ints
from protocol.model.encoder import Flows

DATA = ("days",)
SEEDS = (1, 2, 3, 4, 5)
NOTHING, NEW = "new, with no rows", "new, with its benign flows"
RUN, TAUGHT = "after a run on its benign flows", "after a run on its labelled flows"
STAGES = (NOTHING, NEW, RUN, TAUGHT)
FOREST, POOLED, UNLABELLED = "forest", "pooled LightGBM", "logs without labels"
SERVICE, YEAR, SPEED = "one service", "a year", "speed with findings, as a share"
REPORTED, TUNING = "logs that tuned nothing", "tuning logs"
_TILT = 0.35  # of LightGBM's class weights
_BY_SITE = {"attacks": "Attack flows", "caught": "Caught, %", "false": "Other alerts a day"}
_SUMMARY = {
    "caught": "Attack flows caught, mean of sites, %",
    "least caught": "At the worst site",
    "all caught": "Of all sites' attack flows",
    "false": "False alerts a day, mean of sites",
    "most false": "At the worst site",
}

_RULES = (findings.OURS, findings.ZEEK, findings.BEACONS)
_FINDINGS = {
    "hosts": "Infected or attacked hosts",
    "found": "Found, %",
    "false": "False findings a day, mean of sites",
    "most false": "At the worst site",
    "all": "All findings",
}
# A detector's answers to the watched flows at each stage, from a site's name and its first half.
Watch = Callable[[Workspace, str, Log, Flows], Iterator[Ints]]


def workspaces(space: Workspace, first_seed: bool) -> list[Workspace]:
    return [space, *([space.variant("service", setting=SERVICE)] if first_seed else [])]


def measure(space: Workspace) -> dict[str, Figures]:
    if space.setting == SERVICE:
        arms = {SPEED: service.speed, YEAR: service.year}
        return {
            n: space.figures(n, partial(arm, space, _trained(space))) for n, arm in arms.items()
        }
    found = {UNLABELLED: space.figures(UNLABELLED, partial(_unlabelled, space))} | _findings(space)
    for detector, watch in ((FOREST, _forest), (POOLED, _lightgbm)):
        sites = {
            name: space.figures(f"{detector} at {name}", partial(_at_site, space, name, watch))
            for name in logs.labelled(space.data)
        }
        found |= {f"{detector}, {stage}": _summary(sites, stage) for stage in STAGES}
    return found


def _findings(space: Workspace) -> dict[str, Figures]:
    at_site = partial(findings.at_site, space, _trained(space))
    sites = {
        name: space.figures(f"findings at {name}", partial(at_site, name))
        for name in logs.as_written(space.data)
    }
    labelled = logs.labelled(space.data)
    parts = {
        REPORTED: [sites[name] for name in labelled if name not in findings.TUNING],
        TUNING: [sites[name] for name in labelled if name in findings.TUNING],
    }
    return {f"findings at {name}": site for name, site in sites.items()} | {
        f"{rule}, {part}": findings.summary(some, rule)
        for part, some in parts.items()
        for rule in _RULES
    }


def _at_site(space: Workspace, name: str, watch: Watch) -> Figures:
    first, second = logs.labelled(space.data)[name].halves
    return {
        f"{stage}/{figure}": value
        for stage, given in zip(STAGES, watch(space, name, first, second.flows), strict=True)
        for figure, value in _figures(second, given).items()
    }


def _forest(space: Workspace, name: str, first: Log, watched: Flows) -> Iterator[Ints]:
    """A removal is exact, so it leaves the model of a fleet that never had the site."""
    with space.scratch(_trained(space)) as copy, closing(Simulator(copy, space.seed)) as fleet:

        def answers() -> Ints:
            return site_model(fleet.devices["new"], fleet.model).verdicts(watched)[1]

        fleet.forget([name])
        yield verdicts(fleet.model, watched)
        fleet.join("new", first.flows[~first.is_attack])
        fleet.settle()
        yield answers()
        train_and_promote(fleet)
        yield answers()
        fleet.add("new", first.flows[first.is_attack])
        train_and_promote(fleet)
        yield answers()


def _lightgbm(space: Workspace, name: str, first: Log, watched: Flows) -> Iterator[Ints]:
    """It has nothing like a correction, so a site's rows change it only when it is fitted again."""
    others = [log.flows for other, log in logs.labelled(space.data).items() if other != name]
    names = DATASET.classes.names

    def answers(*more: Flows) -> Ints:
        flows = Flows.concatenate([*others, *more])
        encoder = fit_encoder(DATASET.schema, flows)
        booster = pooled.fitted(OwnRows.of(flows, names).examples(encoder), _TILT, space.seed)
        return np.asarray(booster.predict(encoder.encode(watched)))

    yield from [answers()] * 2
    yield answers(first.flows[~first.is_attack])
    yield answers(first.flows)


def _trained(space: Workspace) -> Path:
    def build(folder: Path) -> None:
        with closing(Simulator.create(folder, DATASET, space.seed, model="forest")) as fleet:
            for name, log in logs.labelled(space.data).items():
                fleet.join(name, log.flows)
            fleet.settle()
            train_and_promote(fleet)

    return space.built("trained", build)


def _unlabelled(space: Workspace) -> Figures:
    """Whole logs, by the model of all labelled sites. Their other alerts need not be false."""
    model = model_of(_trained(space))
    return {
        f"{name}/{figure}": value
        for name, log in logs.unlabelled(space.data).items()
        for figure, value in _figures(log, verdicts(model, log.flows)).items()
    }


def _figures(log: Log, given: Ints) -> Figures:
    alerts, attacks = given != DATASET.classes.names.index(BENIGN), log.is_attack
    found = {"false": alerts[~attacks].sum() / log.days, "attacks": attacks.sum()}
    return found | ({"caught": 100 * alerts[attacks].mean()} if attacks.any() else {})


def _summary(sites: dict[str, Figures], stage: str) -> Figures:
    def by_site(figure: str) -> dict[str, float]:
        key = f"{stage}/{figure}"
        return {name: found[key] for name, found in sites.items() if key in found}

    caught, false, attacks = map(by_site, ("caught", "false", "attacks"))
    return {
        "caught": float(np.mean(list(caught.values()))),
        "least caught": min(caught.values()),
        "all caught": sum(attacks[name] * caught[name] for name in caught) / sum(attacks.values()),
        "false": float(np.mean(list(false.values()))),
        "most false": max(false.values()),
    } | {f"{name}/{f}": value for f in _BY_SITE for name, value in by_site(f).items()}


def targets(trials: list[Trial]) -> list[Target]:
    def found(stage: str, figure: str) -> list[float]:
        return results.values(trials, f"{FOREST}, {stage}", figure)

    def at(site: str, figure: str) -> list[float]:
        return results.values(trials, f"findings at {site}", figure)

    ours, server = (
        partial(results.values, trials, f"{findings.OURS}, {REPORTED}"),
        "internet-server",
    )
    a_day = list(map(operator.truediv, at(server, "findings/all"), at(server, "days")))
    year, speed = (partial(results.values, trials, arm) for arm in (YEAR, SPEED))
    return [
        results.target("% of hosts with a finding", ours("found"), ">=", 90),
        results.target("false findings a day", ours("false"), "<=", 1),
        results.target("findings for nmap", at("nmap-scans", "findings/all"), "<=", 3),
        results.target("findings a day for the Internet server", a_day, "<=", 20),
        results.target("Westermo's attackers found", at("westermo", "findings/found"), ">=", 2),
        results.target("MiB of memory in a year", year("peak MiB"), "<", 100),
        results.target("MiB of disk after a year", year("MiB on disk after a year"), "<", 100),
        results.target("% of labelled attacks held after a year", year("attacks held"), ">=", 100),
        *(results.target(f"{SPEED}: {log}", speed(log), ">=", 0.8) for log in ("attacks", "quiet")),
        results.target(f"{NEW}: false alerts a day", found(NEW, "false"), "<=", 10),
        results.target(f"{NEW}: % caught", found(NEW, "caught"), ">=", 85),
        *(results.target(f"{s}: % caught", found(s, "caught"), ">=", 90) for s in (RUN, TAUGHT)),
    ]


def describe(trials: list[Trial], out: Path) -> str:
    def by_site(arm: str) -> str:
        names = dict.fromkeys(key.split("/")[0] for key in trials[0].arms[arm] if "/" in key)
        rows = (
            [
                name,
                *(results.mean_cell(results.values(trials, arm, f"{name}/{f}")) for f in _BY_SITE),
            ]
            for name in names
        )
        return results.markdown_table([arm, *_BY_SITE.values()], rows)

    arms = [f"{detector}, {stage}" for detector in (FOREST, POOLED) for stage in STAGES]
    each = (f"{FOREST}, {NEW}", f"{FOREST}, {TAUGHT}", UNLABELLED)
    rules = [f"{rule}, {part}" for part in (REPORTED, TUNING) for rule in _RULES]
    sites = [arm for arm in trials[0].arms if arm.startswith("findings at")]
    columns = ["days", "hosts", *(f"{r}/{f}" for r in _RULES for f in ("found", "all", "false"))]
    lasting = [
        (arm, *each)
        for t in trials
        for arm in (YEAR, SPEED)
        for each in t.arms.get(arm, {}).items()
    ]
    return "\n".join(
        [
            results.arms_table(trials, rules, _FINDINGS),
            results.arms_table(trials, sites, {name: name for name in columns}),
            results.markdown_table(["", "", ""], ([a, f, f"{v:,.2f}"] for a, f, v in lasting)),
            results.arms_table(trials, arms, _SUMMARY),
            *map(by_site, each),
        ]
    )
