"""Tickets work once, and a device outlives its keys."""

import secrets
import shutil
from datetime import timedelta

import numpy as np
import pytest

from coordinator.fleet import enrolment
from edge_sdk.agent import joining
from edge_sdk.store.folder import DeviceStore
from protocol.crypto.keys import Identity
from protocol.errors import RescindError
from tests.coordinator.probes import entry_of


def enroll(fleet, name, *, replace=False):
    return enrolment.enroll(fleet.store, name, replace=replace, entropy=secrets.token_bytes)


def join(fleet, ticket, folder):
    link = fleet.broker.connect(ticket.fleet.topics.inbox(ticket.device))
    joining.join(ticket, fleet.folder / folder, link, Identity.generate(), timeout=10)


def test_a_ticket_works_once(fleet):
    ticket = enroll(fleet, "new")
    join(fleet, ticket, "first")
    keys = fleet.store.members["new"].keys

    with pytest.raises(RescindError, match="the ticket was used"):
        join(fleet, ticket, "second")
    assert fleet.store.members["new"].keys == keys
    assert not (fleet.folder / "second").exists()


def test_an_expired_ticket_is_refused(fleet, monkeypatch):
    monkeypatch.setattr(enrolment, "TICKET_LIFETIME", timedelta(seconds=-5))

    with pytest.raises(RescindError, match="has expired"):
        join(fleet, enroll(fleet, "new"), "first")
    assert fleet.store.members["new"].state == "invited"


def test_a_newer_ticket_voids_the_older(fleet):
    older, _ = enroll(fleet, "new"), enroll(fleet, "new")

    with pytest.raises(RescindError, match="newer ticket"):
        join(fleet, older, "first")


def test_a_replaced_device_keeps_its_entry_so_one_removal_covers_it_all(hasty):
    fleet = hasty()
    before, entry = fleet.store.members["d0"], entry_of(fleet, "d0")
    fleet.stop("d0")
    fleet.devices["d0"].database.close()
    shutil.rmtree(fleet.folder / "devices/d0")

    join(fleet, enroll(fleet, "d0", replace=True), "devices/d0")
    fleet.devices["d0"] = DeviceStore(fleet.folder / "devices/d0")
    fleet.start("d0")

    after = fleet.store.members["d0"]
    assert after.keys != before.keys
    assert (after.pseudonym, after.canaries) == (before.pseudonym, before.canaries)
    np.testing.assert_array_equal(entry_of(fleet, "d0"), entry)

    removal = fleet.forget(["d0"]).removal
    assert [test.canary for test in removal.canaries] == before.canaries
    assert entry_of(fleet, "d0") is None
    with pytest.raises(RescindError, match="another name"):
        enroll(fleet, "d0", replace=True)
