"""A new signing key: devices follow it, and the first one still verifies everything."""

import json
import shutil

import msgspec
import pytest

from coordinator import RescindError
from edge_sdk import verify
from protocol.crypto.keys import MOST_HANDOVERS, Handover, Identity, heir, to_pem
from protocol.errors import Rejected, VerificationError
from protocol.receipts import receipt
from protocol.wire.envelope import EnvelopeCodec
from protocol.wire.messages import Standing
from tests.coordinator.probes import operator, restored
from tests.support import SPLIT


def test_devices_follow_also_over_several_keys_and_every_receipt_verifies(forest, tmp_path):
    key, fleet = shutil.copy(forest.store.folder / "coordinator.pub", tmp_path), operator(forest)
    forest.forget(["d3"])
    forest.stop("d1")
    for _ in range(2):
        fleet.rotate_key()
        forest.settle()
    assert fleet.status().key.waiting == ["d1"]

    forest.forget(["d2"])
    forest.start("d1")
    forest.join("new", SPLIT.devices[3])
    assert forest.train().state == "published"

    assert fleet.status().key.waiting == []
    assert {forest.devices[n].model().digest for n in ("d0", "d1", "new")} == {forest.model.digest}
    for number in (1, 2):
        fleet.export(number, tmp_path / str(number), with_model=True)
        assert verify(tmp_path / str(number), key).forgetting_shown
    signer = json.loads(forest.store.requests[2].receipt)["signatures"][0]["keyid"]
    assert signer == fleet.status().key.key
    (tmp_path / "latest.pub").write_bytes(to_pem(forest.store.identity.public.signing))
    assert verify(tmp_path / "2", tmp_path / "latest.pub").forgetting_shown


def test_a_device_that_has_followed_ignores_the_old_key_also_after_a_restart(forest):
    operator(forest).rotate_key()
    forest.settle()
    forest.stop("d0")
    forest.start("d0")
    device, fleet = forest.devices["d0"], forest.store.config.fleet
    order = msgspec.msgpack.encode(Standing(2**30, removed=True))

    for thief in (forest.store.founder, Identity(bytes(32), forest.store.founder)):
        codec = EnvelopeCodec(fleet.id, "coordinator", thief, lambda _: device.identity.public)
        forest.broker.publish(fleet.topics.inbox("d0"), codec.wrap("d0", order))
        forest.settle()

    assert forest.agents["d0"].channel.drops["bad signature"] == 2
    assert not device.state.removed


def test_a_handover_needs_the_old_keys_signature(forest):
    operator(forest).rotate_key()
    issued = json.loads(forest.forget(["d3"]).receipt)
    stranger = Identity(bytes(32), Identity(bytes(31) + b"1"))
    with pytest.raises(Rejected):
        heir(forest.store.key, stranger.handovers)
    with pytest.raises(Rejected):
        heir(
            forest.store.key,
            [Handover(stranger.public, forest.store.identity.handovers[0].signature)],
        )

    del issued["signatures"][0]["handovers"]
    with pytest.raises(VerificationError, match="not signed with this key"):
        receipt.verify(json.dumps(issued).encode(), forest.store.key)


def test_a_backup_and_a_ticket_carry_the_new_key(forest, tmp_path):
    operator(forest).rotate_key()
    operator(forest).backup(tmp_path / "backup")
    forest.forget(["d3"])

    again = restored(forest, tmp_path / "backup")

    assert again.devices["d0"].model().version == again.model.version
    again.close()


def test_a_backup_from_before_the_key_says_so(forest, tmp_path, caplog):
    operator(forest).backup(tmp_path / "backup")
    operator(forest).rotate_key()
    forest.forget(["d3"])

    restored(forest, tmp_path / "backup").close()

    assert "a key that is newer than the backup" in caplog.text


def test_the_longest_line_of_keys_still_fits_a_packet(forest):
    fleet = operator(forest)
    for _ in range(MOST_HANDOVERS):
        fleet.rotate_key()
    with pytest.raises(RescindError, match="100 times"):
        fleet.rotate_key()
    forest.settle()

    assert fleet.status().key.waiting == []
