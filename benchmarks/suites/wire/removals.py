"""Rescind's enrolment and its removals, with all of their work done."""

import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from benchmarks.live import Live, live
from benchmarks.proxy import proxy
from benchmarks.suites.wire import links
from benchmarks.suites.wire.links import Link
from benchmarks.workspace import Figures, Workspace
from coordinator.demo.script import most_common_attack
from coordinator.fleet import enrolment
from edge_sdk import Device
from edge_sdk.store import withdrawing
from edge_sdk.store.folder import DeviceStore
from protocol.errors import RescindError

ENROLMENT = "enrolment"


def on_a_network(space: Workspace, trained: Path, link: Link) -> Figures:
    """One after another, on one fleet. Keys are `event/figure`."""
    first, second, third, *_ = sorted(space.rows, key=lambda name: -len(space.rows[name]))
    label = most_common_attack(space.dataset, space.split.coordinator)
    with live(space, trained, link.line) as fleet:
        return {
            **_removal(fleet, link, "arfu", first, partial(_withdraw, fleet, first)),
            **_removal(fleet, link, "subtract", second, partial(_forget, fleet, second, "auto")),
            **_removal(fleet, link, "retrain", third, partial(_forget, fleet, third, "retrain")),
            **_removal(
                fleet,
                link,
                "feddam",
                "",
                partial(fleet.intake.forget_class, label, method="auto", strict=False),
            ),
            **_enrolment(fleet, link),
        }


def on_the_exact_model(space: Workspace, trained: Path, link: Link) -> Figures:
    with live(space, trained, link.line) as fleet:
        name = next(iter(space.rows))
        return _removal(fleet, link, "exact", name, partial(_forget, fleet, name, "auto"))


def _forget(fleet: Live, name: str, method: str) -> None:
    fleet.intake.forget_devices([name], method=method, compromised=False, strict=False)


def _withdraw(fleet: Live, name: str) -> None:
    device = DeviceStore(fleet.folder / "devices" / name)
    with closing(device.database):
        withdrawing.withdraw_device(device)
    fleet.work_until(fleet.store.waiting_requests)


def _removal(
    fleet: Live, link: Link, method: str, leaver: str, ask: Callable[[], object]
) -> Figures:
    """Until every device has confirmed. Nothing, if another method had to take over."""
    fleet.service.idle(link.settling)
    staying = [fleet.lines[m.name] for m in fleet.service.env.active() if m.name != leaver]
    start = time.monotonic()
    try:
        ask()
    except RescindError:  # the data has no attack class to spare
        return {}
    fleet.settle()
    seconds = time.monotonic() - start
    fleet.service.idle(3 * link.settling)
    span, removal = (start, time.monotonic()), fleet.store.requests.values()[-1].removal
    found = {"seconds": seconds} | links.traffic(staying, span)
    if leaver:
        own = links.traffic([fleet.lines[leaver]], span)
        found |= {"leaver_down": own["down"], "leaver_up": own["up"]}
    return _under(method, found) if removal and removal.method == method else {}


def _enrolment(fleet: Live, link: Link) -> Figures:
    """From the ticket until the new device holds the model."""
    ticket = enrolment.enroll(fleet.store, "newcomer", replace=False, entropy=secrets.token_bytes)
    file, line = fleet.folder / "newcomer.ticket", link.line()
    with proxy(ticket.fleet.broker, line) as far, ThreadPoolExecutor(1) as pool:
        file.write_bytes(replace(ticket, fleet=replace(ticket.fleet, broker=far)).to_bytes())
        start = time.monotonic()
        joining = pool.submit(Device.join, file, fleet.folder / "newcomer", timeout=120)
        fleet.work_until(joining.done)
        span = start, time.monotonic()
        if joining.result().status().model is None:
            return {}
    return _under(ENROLMENT, {"seconds": span[1] - start} | links.traffic([line], span))


def _under(event: str, figures: Figures) -> Figures:
    return {f"{event}/{key}": value for key, value in figures.items()}
