"""What each release stored still opens whole, and what it said is still understood."""

import json
import subprocess
import sys
import tarfile
from contextlib import closing

import msgspec
import numpy as np
import pytest

from benchmarks.simulator import Simulator
from coordinator import Coordinator
from coordinator.access.tokens import Tokens, digest
from coordinator.fleet.roster import keys_of
from coordinator.store.folder import Store
from edge_sdk import Device, verify
from protocol.receipts.commitment import Commitment, Opening
from protocol.receipts.selector import Found
from protocol.wire import steps
from protocol.wire.envelope import Postbox
from protocol.wire.messages import Chunk, Message, Want
from protocol.wire.ticket import Ticket
from tests.places import HOST, holds_address, placed, records
from tests.releases import networks
from tests.releases.earlier import HERE, RELEASES, holds, shown
from tests.support import SPLIT

REPLIES = {
    "train": steps.Update,
    "tally": steps.Tallied,
    "overwrite": steps.Overwritten,
    "appraise": steps.Appraisal,
    "survey": steps.Census,
    "commit": Commitment,
    "reveal": Opening,
    "infer": steps.Exposure,
}
LATER_REPLIES = {
    "grow": steps.Grown,
    "evaluate": steps.Scores,
    "gauge": steps.Gauged,
    "search": Found,
}


@pytest.fixture(params=RELEASES)
def release(request, tmp_path):
    for path in HERE.glob(f"{request.param}-*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(tmp_path / request.param, filter="tar")
    return tmp_path / request.param


@pytest.fixture(params=["network", "exact"])
def kept(request, release):
    return release / request.param


def assert_shows_what_it_showed(folder):
    seen = json.loads((folder / "seen.json").read_bytes())
    for member in seen["devices"]:
        del member["late"]  # it depends on today
    assert holds(json.loads(msgspec.json.encode(shown(folder))), seen)


def test_the_folders_show_what_they_showed(kept):
    assert_shows_what_it_showed(kept)


@pytest.mark.parametrize("release", RELEASES[1:], indirect=True)
def test_a_forest_keeps_its_erasure_keys_pause_and_token(release):
    folder = release / "forest"
    assert_shows_what_it_showed(folder)
    bundle = verify(folder / "bundle", folder / "fleet/coordinator.pub")
    assert bundle.removal.request.reference == "case 7"
    assert Coordinator(folder / "fleet").status().schedule
    Coordinator(folder / "fleet").schedule(None)  # or what follows would depend on today
    assert holds_address(folder / "devices/d1")

    with closing(Simulator(folder, seed=1)) as fleet:
        fleet.settle()
        assert not holds_address(folder / "devices")
        assert Device(folder / "devices/d1").add(records(placed(SPLIT.test[:5], HOST))).rows == 0
        assert fleet.train().state == "published"
        assert fleet.devices["d1"].model().digest == fleet.model.digest
        assert Tokens(fleet.store.database).find(digest((folder / "token").read_text()))
    status = Coordinator(folder / "fleet").status()
    assert (status.key.handovers, status.key.waiting, status.paused) == (1, [], ["d2"])


def test_the_fleet_goes_on_with_its_open_request_and_trains(kept):
    with closing(Simulator(kept, seed=1)) as fleet:
        fleet.settle()
        assert fleet.store.requests[5].state == "deployed"
        assert fleet.train(1).state == "published"
        assert fleet.devices["d3"].model().digest == fleet.model.digest


def test_receipts_and_the_bundle_verify(kept):
    files = [*sorted(kept.glob("fleet/receipts/*.json")), kept / "bundle"]

    scopes = [verify(file, kept / "fleet/coordinator.pub").removal.request.scope for file in files]

    assert scopes == ["device", "rows", "class", "own", "device"]


def test_the_backup_restores(kept):
    fleet = Coordinator.restore(kept / "backup", kept / "new", receipts=[kept / "fleet/receipts"])
    assert (fleet.status().forgotten_classes, fleet.status().devices) == (["Scan"], 3)


def test_a_flow_that_was_reported_can_still_be_labelled(kept):
    benign = Coordinator(kept / "fleet").status().benign_classes[0]
    assert Device(kept / "devices/d3").label([(kept / "id").read_text()], benign) == 1


def test_the_built_in_networks_compute_what_they_did(release):
    for name, logits in json.loads((release / "networks.json").read_bytes()).items():
        np.testing.assert_allclose(networks.answers(name), logits, atol=1e-3)


def test_the_ticket_opens(kept):
    written = (kept / "new.ticket").read_bytes()
    ticket = Ticket.from_bytes(written)

    assert holds(json.loads(ticket.to_bytes()), json.loads(written))
    assert ticket.access.tls().cert_store_stats()["x509_ca"] == 1


def test_every_message_step_and_reply_is_understood(release):
    def understood(old, kind):
        parsed = msgspec.msgpack.decode(msgspec.msgpack.encode(old), type=kind)
        return holds(msgspec.msgpack.decode(msgspec.msgpack.encode(parsed)), old)

    messages = msgspec.msgpack.decode((release / "messages.msgpack").read_bytes())

    assert [n for n, old in messages.items() if not understood(old, Message | Chunk | Want)] == []
    for step, reply in (REPLIES if release.name == "0.1.0" else REPLIES | LATER_REPLIES).items():
        assert understood(messages[f"task {step}"]["step"], steps.Step)
        assert understood(messages[f"result {step}"]["reply"], reply)


def test_a_sealed_packet_opens(release):
    store = Store(release / "exact/fleet")
    postbox = Postbox(
        store.config.fleet.id, "coordinator", store.identity, lambda peer: keys_of(store, peer)
    )

    sender, plain, _ = postbox.unwrap((release / "hello.packet").read_bytes())

    assert (sender, msgspec.msgpack.decode(plain)["t"]) == ("d3", "hello")


# A fleet can be founded without data too. With data, its model is still `edge`.
LOOSENED = {
    "0.1.0": [
        "coordinator.Coordinator.create: model defaults to 'edge'",
        "coordinator.Coordinator.create: requires folder, data",
        "rescind init --model: defaults to edge",
        "rescind init: requires --data, argument 1",
    ]
}


def test_all_that_it_offered_is_offered_still(release):
    command = [sys.executable, HERE / "surface.py", release / "exact"]
    today = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    offered = (HERE / f"surface-{release.name}.txt").read_text().splitlines()

    assert sorted(set(offered) - set(today.splitlines())) == LOOSENED.get(release.name, [])
