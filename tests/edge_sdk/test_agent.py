"""The real agent, against a coordinator that the test plays by hand."""

import shutil
from contextlib import closing

import msgspec
import numpy as np
import pytest

from coordinator.store.folder import Store
from edge_sdk.agent.loop import Agent
from edge_sdk.common.readers.flows import Batch
from edge_sdk.store import withdrawing, witness
from edge_sdk.store.folder import DeviceStore
from protocol.crypto.keys import Identity
from protocol.crypto.merkle import Tree
from protocol.errors import StorageFault
from protocol.model.manifest import Model, Version
from protocol.model.tensors import Tensor
from protocol.receipts.checkpoints import Checkpoint, origin_of
from protocol.receipts.log import ModelReleased, leaf
from protocol.receipts.withdrawal import Wipe, acknowledgement
from protocol.transport.memory import MemoryBroker
from protocol.wire.channel import Channel, Received
from protocol.wire.envelope import EnvelopeCodec
from protocol.wire.messages import (
    Deploy,
    Hello,
    Missed,
    Outcome,
    Ping,
    Poke,
    ReleaseProof,
    Standing,
    Task,
)
from protocol.wire.steps import Train, Update
from protocol.wire.topics import COORDINATOR
from tests.support import SPLIT


class Peer:
    def __init__(self, folder, identity, log):
        self.log = log
        self.store, self.identity, broker = DeviceStore(folder), identity, MemoryBroker()
        self.fleet, self.first = self.store.profile.fleet, self.store.model()
        self.agent = Agent(self.store, broker.connect(self.fleet.topics.inbox("d0")))
        self.agent.channel.link.actor = self.agent.step
        self.drops = self.agent.channel.drops
        codec = EnvelopeCodec(
            self.fleet.id, COORDINATOR, identity, lambda _: self.store.identity.public
        )
        link = broker.connect(self.fleet.topics.inbox(COORDINATOR))
        self.channel = Channel(link, self.fleet.topics, codec)
        self.say(Standing(self.store.state.revision))

    def say(self, message):
        """The answers."""
        self.channel.send("d0", message)
        events = [self.channel.receive(0) for _ in range(20)]
        return [event.message for event in events if isinstance(event, Received)]

    def deploy(self, ahead=1, signer=None, **changes):
        model = self.first
        content = {
            "classes": model.classes,
            "graphs": model.graphs,
            "encoder": model.encoder,
            "weights": Tensor.encode(model.weights + 1, "float16"),
        }
        version = Version(model.version.epoch, model.version.sequence + ahead)
        new = Model.release(
            signer or self.identity, fleet=self.fleet.id, version=version, network="edge",
            **content | changes,
        )  # fmt: skip
        parts = [part for digest, part in new.parts.items() if digest not in model.parts]
        return Deploy(new.signed, parts, self.logged(new) if ahead > 0 and not signer else None)

    def logged(self, model):
        """The proof of a log that has grown by this model."""
        release = ModelReleased(model.version, model.digest, self.first.digest)
        self.log.append(leaf(release))
        tree, seen = Tree(self.log), witness.memory(self.store).size
        signature = self.identity.sign(
            Checkpoint(origin_of(self.fleet.id, 1), tree.size, tree.root).text
        )
        return ReleaseProof(
            release,
            tree.size,
            tree.proof(tree.size - 1),
            signature,
            seen,
            tree.consistency(seen),
            None,
        )

    def stated(self):
        (hello,) = self.say(Ping())
        return hello.wipe and Wipe.verify(
            hello.wipe, self.store.identity.public.signing, self.fleet.id
        )

    def task(self, number=1, step=None, **changes):
        step = step or Train(Tensor.encode(self.first.weights, "float16"), 2, 1e-3, [9] * 5)
        task = Task(number, self.first.version, 7, msgspec.Raw(msgspec.msgpack.encode(step)))
        return msgspec.structs.replace(task, **changes)


@pytest.fixture
def peer(folder, templates, tmp_path):
    store = Store(shutil.copytree(templates / "trained/fleet", tmp_path / "fleet"))
    with closing(store.database):
        return Peer(folder, store.identity, store.log.leaves())


def test_a_ping_gets_the_devices_state(peer):
    (hello,) = peer.say(Ping())
    assert (hello.model, hello.parts) == (peer.first.version, list(peer.first.parts))
    assert sum(hello.counts) == pytest.approx(0.9 * peer.store.rows.total(), rel=0.05)


def test_a_task_is_answered_once_and_its_seed_fixes_the_update(peer):
    (first,), (second,) = peer.say(peer.task(1)), peer.say(peer.task(2))
    delta = msgspec.msgpack.decode(first.reply, type=Update).delta
    assert 0 < np.abs(delta.decode(len(peer.first.weights))).max() < 0.01
    assert first.reply == second.reply
    assert (peer.say(peer.task(2)), peer.drops) == ([], {"replayed": 1})


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"step": {"t": "from the future"}}, "unsupported"),
        ({"step": Train(Tensor("float32", b""), 1, float("nan"), [])}, "unsupported"),
        ({"step": Train(Tensor("float32", b""), 1, 0.1, [9] * 5)}, "failed"),
        ({"model": Version(9, 9)}, "other model"),
        ({"excluded": [0, 1, 2, 3, 4]}, "no rows"),
    ],
)
def test_a_task_that_cannot_run_gets_a_typed_refusal(peer, changes, reason):
    (refusal,) = peer.say(peer.task(5, **changes))
    assert (refusal.task, refusal.reason) == (5, reason)
    assert isinstance(peer.say(Ping())[0], Hello)


def test_a_poke_recovers_a_lost_task_or_answer(peer):
    assert peer.say(Poke(1)) == [Missed(1)]
    answers = peer.say(peer.task(1))
    peer.channel.link.broker.clock += 3
    assert peer.say(Poke(1)) == answers


def test_an_answer_that_is_still_on_its_way_is_not_sent_again(peer):
    peer.say(peer.task(1))
    peer.channel.link.broker.clock += 3
    peer.agent.channel.link.is_sending = True
    assert peer.say(Poke(1)) == []


def test_a_newer_model_is_installed_from_the_parts_that_changed(peer):
    deploy, announced = peer.deploy(), []
    peer.agent.on_model = announced.append
    (hello,) = peer.say(deploy)
    assert len(deploy.parts) == 1
    assert hello.model == peer.store.model().version == announced[0].version > peer.first.version


def test_an_older_or_replayed_model_is_refused(peer):
    newest = peer.deploy(ahead=2)
    for deploy in (newest, newest, peer.deploy(ahead=1), peer.deploy(ahead=0)):
        peer.say(deploy)
    assert (peer.store.model().signed, peer.drops) == (newest.manifest, {"stale": 3})


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"signer": Identity(b"other")}, "bad signature"),
        ({"weights": Tensor("float32", b"")}, "malformed"),
        ({"weights": ["int4", b""]}, "malformed"),
        ({"encoder": {"from": "the future"}}, "malformed"),
    ],
)
def test_an_unusable_model_leaves_the_old_one_in_service(peer, changes, reason):
    peer.say(peer.deploy(**changes))
    assert (peer.store.model().digest, peer.drops) == (peer.first.digest, {reason: 1})


def test_a_forgotten_class_is_wiped_never_named_and_never_stored_again(peer, device, csv):
    scans = SPLIT.test[SPLIT.test.labels == "Scan"]
    device.add(csv(scans))
    peer.say(peer.deploy(classes=peer.first.classes.masking([4])))
    assert device.add(csv(scans)).forgotten == len(scans)
    assert "Scan" not in {*device.status().rows, *(d.label for d in device.detect(csv(scans)))}


def test_a_removed_device_wipes_itself_and_takes_no_model(peer):
    peer.say(Standing(peer.store.state.revision, removed=True))
    whole = Deploy(peer.first.signed, list(peer.first.parts.values()))
    peer.say(whole)
    assert (peer.store.model(), peer.store.rows.total(), peer.drops) == (None, 0, {"stale": 1})


def test_a_false_receipt_is_not_kept(peer):
    outcome = Outcome(1, "deployed", serial=1, receipt=b"{}")
    peer.say(Standing(peer.store.state.revision, outcomes=[outcome]))
    assert (list(peer.store.folder.glob("receipts/*")), peer.drops) == ([], {"bad signature": 1})


def test_a_statement_travels_only_until_it_is_noted_and_again_when_it_changes(peer):
    (hello,) = peer.say(Ping())
    peer.say(Standing(hello.revision, noted=b"another"))
    assert peer.stated() == Wipe(peer.first.version)

    peer.say(Standing(hello.revision, noted=acknowledgement(hello.wipe)))
    assert peer.stated() is None

    peer.say(peer.deploy())
    assert peer.stated() == Wipe(peer.store.model().version) != Wipe(peer.first.version)


@pytest.mark.parametrize("removed", [False, True])
def test_a_wipe_that_was_cut_short_is_not_signed_for_until_it_is_redone(peer, monkeypatch, removed):
    asked = withdrawing.withdraw_rows(peer.store, [Batch("", SPLIT.devices[0][:2], [1, 2])])
    if removed:
        (peer.store.folder / "model.rescind").unlink()

    def order():
        outcome = Outcome(1, "auditing", asked, wipe=True)
        peer.say(Standing(peer.store.state.revision, removed, [outcome]))
        return peer.stated()

    def busy(rebuild):
        raise StorageFault("another program holds the database open")

    with monkeypatch.context() as patch:
        patch.setattr(peer.store.database, "scrub", busy)
        assert order() == Wipe(None if removed else peer.first.version)
    assert order() == (Wipe(removed=True) if removed else Wipe(peer.first.version, [asked]))


def test_a_withdrawal_that_it_does_not_know_is_never_signed_for(peer):
    outcome = Outcome(1, "auditing", "0" * 32, wipe=True)
    peer.say(Standing(peer.store.state.revision, outcomes=[outcome]))
    assert peer.stated().withdrawals == []


@pytest.mark.parametrize(("state", "at_rest"), [("scheduled", False), ("failed", True)])
def test_a_removed_device_keeps_asking_only_while_a_receipt_is_to_come(peer, state, at_rest):
    for _ in range(2):
        peer.say(Standing(peer.store.state.revision, True, [Outcome(2, state)]))
    assert peer.agent.acknowledged == at_rest
