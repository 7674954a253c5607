"""A wipe is claimed only when the device has signed for it, and every receipt reaches it."""

import secrets
import shutil

import msgspec
import pytest
from msgspec.structs import replace

from coordinator.fleet import enrolment
from edge_sdk import VerificationError, verify
from edge_sdk.agent import joining
from edge_sdk.common.storage.layout import KEY_FILE
from edge_sdk.store.folder import DeviceStore
from protocol.crypto import dsse
from protocol.crypto.keys import Identity
from protocol.receipts.withdrawal import Confirmation, Confirmations, Wipe
from protocol.wire.messages import CHECK_IN_SECONDS, Hello
from tests.coordinator.probes import exact_fleet, holders, operator, restored, rows_as_stored
from tests.support import SPLIT

ROWS, MORE_ROWS = SPLIT.devices[0][:40], SPLIT.devices[0][40:60]


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """An `exact` fleet, whose removals are quick and never refused."""
    fleet = exact_fleet(tmp_path_factory.mktemp("wipes"))
    for number in range(2):
        fleet.join(f"d{number}", SPLIT.devices[number])
    fleet.train(1)
    fleet.close()
    return fleet.folder


@pytest.fixture
def fleet(template, simulate):
    return simulate(template)


def names(fleet, pseudonyms):
    return [m.name for m in fleet.store.members.values() if m.pseudonym in pseudonyms]


def awaited(fleet):
    found = {device.name: device.awaited for device in operator(fleet).devices() if device.awaited}
    assert operator(fleet).status().unconfirmed == list(found)
    return found


def exported(fleet, request):
    operator(fleet).export(request.number, bundle := fleet.folder / secrets.token_hex(4))
    return bundle


def outstanding(fleet, request):
    return names(fleet, verify(exported(fleet, request), fleet.store.folder / KEY_FILE).outstanding)


def until_committed(fleet, number):
    while not fleet.store.requests[number].removal:
        fleet.service.work()


def put_back(fleet, name, copy):
    if name in fleet.agents:
        fleet.stop(name)
    fleet.devices[name].database.close()
    shutil.rmtree(folder := fleet.folder / "devices" / name)
    fleet.devices[name] = DeviceStore(shutil.copytree(copy, folder))
    fleet.start(name)


def reimage(fleet, name):
    """The old card stays among the devices' folders."""
    fleet.stop(name)
    fleet.devices[name].database.close()
    (folder := fleet.folder / "devices" / name).rename(folder.with_name("old-card"))
    ticket = enrolment.enroll(fleet.store, name, replace=True, entropy=secrets.token_bytes)
    link = fleet.broker.connect(ticket.fleet.topics.inbox(name))
    joining.join(ticket, folder, link, Identity.generate(), timeout=10)
    fleet.devices[name] = DeviceStore(folder)
    fleet.start(name)
    fleet.settle()


def hellos_during(fleet, name, seconds):
    channel, sent = fleet.agents[name].channel, []
    send = channel.send
    channel.send = lambda peer, message: (sent.append(message), send(peer, message))
    fleet.service.idle(seconds)
    return [message for message in sent if isinstance(message, Hello)]


def test_withdrawn_rows_are_gone_before_the_receipt_says_so(fleet, monkeypatch):
    at_signing, next_serial = [], fleet.store.next_serial

    def spy():
        at_signing.append(holders(fleet, rows_as_stored(ROWS)))
        return next_serial()

    monkeypatch.setattr(fleet.store, "next_serial", spy)
    assert holders(fleet, rows_as_stored(ROWS)) == ["d0"]

    request = fleet.withdraw("d0", ROWS)

    assert (at_signing, request.removal.unconfirmed) == ([[]], [])
    assert (awaited(fleet), outstanding(fleet, request)) == ({}, [])
    assert [hello.wipe for hello in hellos_during(fleet, "d0", CHECK_IN_SECONDS)] == [None]


def test_a_device_that_signs_late_is_confirmed_in_a_later_bundle(fleet):
    number = fleet.ask_to_withdraw("d0", ROWS)
    until_committed(fleet, number)
    fleet.stop("d0")
    fleet.settle()
    request = fleet.store.requests[number]
    assert names(fleet, request.removal.unconfirmed) == outstanding(fleet, request) == ["d0"]

    fleet.start("d0")
    fleet.settle()

    assert (awaited(fleet), outstanding(fleet, request)) == ({}, [])
    assert holders(fleet, rows_as_stored(ROWS)) == []


@pytest.mark.parametrize("took_receipt", [False, True])
def test_a_copy_from_before_the_withdrawal_is_not_counted_as_wiped(fleet, template, took_receipt):
    number = fleet.ask_to_withdraw("d0", ROWS)
    until_committed(fleet, number)
    if not took_receipt:
        fleet.stop("d0")
    fleet.settle()

    put_back(fleet, "d0", template / "devices/d0")
    fleet.service.idle(5)

    assert holders(fleet, rows_as_stored(ROWS)) == ["d0"]
    assert fleet.devices["d0"].state.receipt_serial == fleet.store.requests[number].serial
    assert awaited(fleet) == {"d0": f"the wipe for request {number}"}
    assert outstanding(fleet, fleet.store.requests[number]) == ["d0"]
    assert "d0" in fleet.service.dispatcher.roster.current  # it still gets models and tasks


def test_a_removed_device_that_is_put_back_from_a_copy_wipes_again(fleet, template):
    request = fleet.withdraw("d0")

    put_back(fleet, "d0", template / "devices/d0")
    fleet.service.idle(5)

    assert (holders(fleet, rows_as_stored(ROWS)), outstanding(fleet, request)) == ([], [])


@pytest.mark.parametrize("revoked", [False, True])
def test_a_new_card_does_not_sign_for_the_old_one(fleet, revoked):
    if revoked:
        operator(fleet).revoke("d0")
    reimage(fleet, "d0")
    assert awaited(fleet) == {}

    request = fleet.withdraw("d0")

    assert holders(fleet, rows_as_stored(ROWS)) == ["old-card"]
    assert names(fleet, request.removal.unconfirmed) == outstanding(fleet, request) == ["d0"]
    assert "before it was re-imaged" in awaited(fleet)["d0"]


def test_what_the_old_card_signed_for_stays_confirmed(fleet):
    request = fleet.withdraw("d0", ROWS)
    reimage(fleet, "d0")
    assert (awaited(fleet), outstanding(fleet, request)) == ({}, [])


def test_a_revoked_device_stays_outstanding(fleet):
    request = fleet.forget(["d0"], compromised=True)

    assert holders(fleet, rows_as_stored(ROWS)) == ["d0"]
    assert awaited(fleet) == {"d0": "the wipe of its rows and model"}
    assert outstanding(fleet, request) == ["d0"]


def test_confirmations_outlive_a_restore_of_the_coordinator(fleet, tmp_path):
    operator(fleet).backup(tmp_path / "backup")
    fleet.withdraw("d0", ROWS), fleet.withdraw("d1")

    again = restored(fleet, tmp_path / "backup")

    assert awaited(again) == {}
    again.close()


def test_confirmations_that_do_not_hold_are_refused(fleet):
    request, key = fleet.withdraw("d0", ROWS), fleet.store.folder / KEY_FILE
    bundle, removal = exported(fleet, request), request.removal
    envelope = msgspec.json.decode((bundle / "wipes.json").read_bytes(), type=dsse.Envelope)
    real = msgspec.json.decode(envelope.content, type=Confirmations)
    ((device, (signed,)),) = real.devices.items()
    own, other, coordinator = fleet.devices["d0"].identity, Identity(b"other"), fleet.store.identity
    whole = Wipe.verify(signed.wipe, signed.key, removal.fleet)

    def saying(wipe, signer=own, named=own):
        confirmation = Confirmation(named.public.signing, wipe.sign(signer, removal.fleet))
        return replace(real, devices={device: [confirmation]}).sign(coordinator)

    for spoilt, cause in [
        (real.sign(other), "not signed with this key"),
        (replace(real, request="0").sign(coordinator), "another request"),
        (replace(real, devices={device: []}).sign(coordinator), "does not cover"),
        (saying(whole, signer=other), "bad signature"),
        (saying(whole, signer=other, named=other), "does not cover"),
        (saying(replace(whole, withdrawals=[])), "does not cover"),
        (saying(replace(whole, model=removal.before.version)), "does not cover"),
        (b"[]", "malformed"),
    ]:
        (bundle / "wipes.json").write_bytes(spoilt)
        with pytest.raises(VerificationError, match=cause):
            verify(bundle, key)
    (bundle / "wipes.json").unlink()
    assert "outstanding" not in msgspec.to_builtins(verify(bundle, key))


def test_withdrawals_that_wait_together_are_each_confirmed_and_answered(fleet):
    numbers = [fleet.ask_to_withdraw("d0", rows) for rows in (ROWS, MORE_ROWS, None)]

    fleet.settle()

    assert [fleet.store.requests[number].removal.unconfirmed for number in numbers] == [[]] * 3
    assert fleet.devices["d0"].open_withdrawals() == []
    assert hellos_during(fleet, "d0", 200) == []


def test_a_receipt_is_delivered_although_a_later_serial_came_first(fleet):
    fleet.withdraw("d0", ROWS)
    with fleet.devices["d0"].change() as state:
        state.receipt_serial += 1000  # as from a coordinator whose clock was ahead

    request = fleet.withdraw("d0", MORE_ROWS)

    assert fleet.devices["d0"].open_withdrawals() == []
    kept = fleet.devices["d0"].folder / f"receipts/request-{request.number}.json"
    assert kept.read_bytes() == request.receipt
    assert hellos_during(fleet, "d0", 200) == []
