"""An honest coordinator passes an audit, and a dishonest one is caught by it or by a gateway."""

import base64
import dataclasses
import hashlib
import importlib.util
import itertools
import json
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from cryptography.hazmat.primitives.serialization import load_pem_public_key
from msgspec.structs import replace

from coordinator import RescindError
from coordinator.models.forest import solving
from coordinator.store.ledger import HOUSE, Ledger, to_fixed
from coordinator.store.log import Log
from coordinator.training import release
from edge_sdk import Device, VerificationError, verify
from edge_sdk.common.certificate import certificate
from edge_sdk.store.withdrawing import withdraw_selected
from protocol.receipts.inputs import Inputs, Listing
from protocol.receipts.selector import Found, Selector
from protocol.wire.messages import Deploy
from tests.coordinator.probes import forest_fleet, holders, operator, restored
from tests.coordinator.recounts import counted
from tests.places import HOST, placed
from tests.support import SPLIT, require

_numbers = itertools.count()


def bundle(fleet, number=1):
    operator(fleet).export(
        number, folder := fleet.folder.parent / f"audit-{next(_numbers)}", audit=True
    )
    return folder


def audit(fleet, number=1, folder=None):
    key = fleet.store.folder / "coordinator.pub"
    return verify(folder or bundle(fleet, number), key, recompute=True).assurance


def alarms(fleet):
    found = {name: Device(device.folder).status().alarms for name, device in fleet.devices.items()}
    return {name: told[0] for name, told in found.items() if told}


def held(fleet, name):
    ledger = fleet.store.ledger
    return ledger.statistics_of(ledger.draft(), fleet.store.members[name].pseudonym)


def solve_with(monkeypatch, extra):
    """The coordinator adds these counts to what it solves from, and lists nothing of them."""
    solve = solving.solve_from
    monkeypatch.setattr(solving, "solve_from", lambda totals, *rest: solve(totals + extra, *rest))


def keep(monkeypatch, owned):
    """The coordinator goes on listing these counts, whatever becomes of their owner."""
    store = Ledger._keep_statistics

    def keep_them(ledger, draft):
        store(
            ledger, dataclasses.replace(draft, statistics=draft.statistics | {owned.owner: owned})
        )

    monkeypatch.setattr(Ledger, "_keep_statistics", keep_them)


def erase(fleet):
    number = operator(fleet).erase([HOST], wait=False).number
    fleet.settle()
    return number


@pytest.fixture
def located(forest):
    """With forty flows of `HOST` at d1."""
    forest.add("d1", placed(SPLIT.test[:40], HOST))
    forest.train()
    return forest


def test_an_honest_fleet_passes_after_every_kind_of_release(tmp_path, small_trees):
    sites = [placed(rows[:300], "192.0.2.1") for rows in SPLIT.devices]
    with closing(
        forest_fleet(tmp_path, sites, own=placed(SPLIT.coordinator[:400], HOST, "192.0.2.2"))
    ) as fleet:
        commands = operator(fleet)
        fleet.add("d1", placed(SPLIT.test[:40], HOST))
        fleet.train()
        fleet.withdraw("d0")
        first = audit(fleet)
        assert (first.witnesses, first.input_witnesses, first.recomputed.devices) == (4, 3, 3)
        assert first.recomputed.own_rows > 0
        commands.backup(tmp_path / "backup")

        for change in (
            lambda: fleet.withdraw("d2", sites[2][:5]),
            lambda: (fleet.add("d2", SPLIT.test[50:90]), fleet.train(hold=True), erase(fleet)),
            lambda: commands.pause("d3"),
            lambda: (commands.resume("d3"), commands.add_class("Worm")),
            lambda: (fleet.train(from_scratch=True, hold=True), fleet.promote()),
            lambda: fleet.forget_class("Scan"),
            lambda: (fleet.train(), commands.rollback()),
            lambda: (commands.rotate_key(), commands.limit_false_alarms(10)),
            lambda: (fleet.reimage("d3", sites[3]), commands.limit_false_alarms(None)),
        ):
            change()
            fleet.settle()
            for request in fleet.store.requests.values():
                assert audit(fleet, request.number).witnesses >= 3
        assert (alarms(fleet), audit(fleet).recomputed.inherited) == ({}, 1)


def test_a_restore_begins_a_branch_that_gateways_and_auditors_are_told_of(forest, tmp_path):
    forest.forget(["d0"])
    operator(forest).backup(tmp_path / "backup")
    forest.withdraw("d1", SPLIT.devices[1][:5])

    with closing(restored(forest, tmp_path / "backup")) as again:
        found, status = audit(again), Device(again.devices["d2"].folder).status()

        assert (found.restores, found.witnesses, alarms(again)) == (1, 4, {})
        assert "restored from a backup" in status.warnings[0]
        assert status.witnessed == str(again.model.version)
        assert any(b'"type":"branch"' in leaf for leaf in again.store.log.leaves())


def test_an_erasure_that_awaits_a_gateway_passes_before_and_after_its_return(located):
    located.stop("d1")
    assert audit(located, erase(located)).witnesses == 3
    located.start("d1")
    located.settle()
    assert (audit(located).witnesses, alarms(located)) == (4, {})


@pytest.mark.parametrize("address", [HOST, "192.0.2.99"])
def test_a_gateways_own_erasure_passes_whether_or_not_it_finds_flows(located, address):
    withdraw_selected(located.devices["d1"], partial(Selector.of, addresses=[address]), None, "")
    located.settle()
    assert (audit(located).witnesses, alarms(located)) == (4, {})


def test_it_keeps_the_leavers_counts_and_does_not_list_them(forest, monkeypatch):
    solve_with(monkeypatch, held(forest, "d0").weighted())
    forest.forget(["d0"])
    with pytest.raises(VerificationError, match="solving again gives other weights"):
        audit(forest)


def test_it_keeps_the_leavers_counts_and_lists_them(forest, monkeypatch):
    solve_with(monkeypatch, (owned := held(forest, "d0")).weighted())
    keep(monkeypatch, owned)
    forest.withdraw("d0")
    with pytest.raises(VerificationError, match="is from before the removal"):
        audit(forest)
    assert "a receipt says were removed" in alarms(forest)["d0"]


@pytest.mark.parametrize("place", range(0, 40, 8))
def test_it_keeps_one_erased_row(located, monkeypatch, place):
    solve_with(monkeypatch, counted(SPLIT.test[place : place + 1], located.model).weighted())
    with pytest.raises(VerificationError, match="solving again gives other weights"):
        audit(located, erase(located))


@pytest.mark.parametrize("remove", [erase, lambda f: f.withdraw("d1", SPLIT.test[:1]).number])
def test_it_keeps_the_counts_from_before_a_deletion(located, monkeypatch, remove):
    keep(monkeypatch, held(located, "d1"))
    with pytest.raises(VerificationError, match="is from before the removal"):
        audit(located, remove(located))
    assert "a receipt says were removed" in alarms(located)["d1"]


def test_it_says_that_a_gateway_found_nothing_when_it_did(located, monkeypatch):
    monkeypatch.setattr("coordinator.fleet.wipes.Wipes.found", lambda *_: Found())
    with pytest.raises(VerificationError, match="is from before the removal"):
        audit(located, erase(located))


def test_it_uses_earlier_counts_and_hides_that_there_are_later_ones(forest, monkeypatch):
    asked = forest.store.log.asked
    keep(monkeypatch, held(forest, "d1"))
    monkeypatch.setattr(Log, "asked", asked)
    forest.add("d1", SPLIT.test)
    forest.train()
    assert "hides that this gateway has given later counts" in alarms(forest)["d1"]
    assert "alarm/d1" in [concern.key for concern in operator(forest).status().concerns]


def test_it_uses_earlier_counts_and_lists_them_as_the_latest(forest, monkeypatch):
    keep(monkeypatch, held(forest, "d1"))
    forest.train()
    monkeypatch.setattr(release, "Listing", lambda *a: replace(Listing(*a), serial=a[2]))
    forest.forget(["d0"])
    with pytest.raises(VerificationError, match="at another time"):
        audit(forest)


def test_earlier_counts_that_it_declares_are_told_to_owner_and_auditor(forest):
    forest.add("d1", SPLIT.test)
    forest.train(hold=True)
    forest.forget(["d0"])

    assert audit(forest).recomputed.outdated == 3
    assert "earlier counts" in Device(forest.devices["d1"].folder).status().warnings[0]


def test_a_gateway_is_told_that_its_counts_are_left_out(forest):
    operator(forest).pause("d1")
    forest.settle()
    (told,) = Device(forest.devices["d1"].folder).status().warnings
    assert "none of this gateway's counts" in told


@pytest.mark.parametrize("factor", [-1, 1])
def test_it_drops_or_doubles_an_honest_input(forest, monkeypatch, factor):
    solve_with(monkeypatch, held(forest, "d1").weighted() * factor)
    forest.forget(["d0"])
    with pytest.raises(VerificationError, match="solving again gives other weights"):
        audit(forest)


def test_it_drops_an_honest_input_from_the_list_too(forest, monkeypatch):
    solve_with(monkeypatch, held(forest, "d1").weighted() * -1)
    others = [each for each in forest.store.members_in_brief.values() if each.name != "d1"]
    monkeypatch.setattr(forest.store.members_in_brief, "values", lambda: others)
    forest.forget(["d0"])

    assert alarms(forest) == {"d1": "model 1.3 does not list this gateway's counts"}
    assert audit(forest).witnesses == 3


def test_it_changes_one_weight(forest, monkeypatch):
    solve = solving.solve_from

    def nudged(totals, draft, *rest):
        solve(totals, draft, *rest)
        draft.post(HOUSE, to_fixed(np.float32(0.01) * (np.arange(len(draft.total)) == 7)))

    monkeypatch.setattr(solving, "solve_from", nudged)
    forest.forget(["d0"])
    with pytest.raises(VerificationError, match=r"\(1 differ\)"):
        audit(forest)


def test_it_ships_another_model_than_it_logged(forest, monkeypatch):
    store, channel = forest.store, forest.service.dispatcher.channel
    other, send, before = (
        release.successor(store, store.ledger.draft(), store.model.classes),
        channel.send,
        forest.model,
    )

    def swap(name, message):
        if name == "d1" and isinstance(message, Deploy):
            message = replace(message, manifest=other.signed, parts=list(other.parts.values()))
        send(name, message)

    monkeypatch.setattr(channel, "send", swap)
    forest.forget(["d0"])

    assert alarms(forest) == {"d1": "model 1.3 is not the one in the log, and was refused"}
    assert forest.devices["d1"].model().version == before.version
    assert audit(forest).witnesses == 3


def test_it_shows_two_histories(forest):
    forest.forget(["d0"])
    honest = bundle(forest)
    forest.store.database.execute("UPDATE log SET entry = ? WHERE place = 2", b"another past")

    assert audit(forest).witnesses == 0
    forest.train()
    assert audit(forest).witnesses == 0
    assert set(alarms(forest).values()) == {"model 1.4 is in a log that has been rewritten"}
    assert audit(forest, folder=honest).witnesses == 4


def test_any_change_to_the_inputs_is_refused(forest):
    forest.forget(["d0"])
    file = bundle(forest) / "inputs.msgpack"
    given = msgspec.msgpack.decode(file.read_bytes(), type=Inputs)
    (name, first), (_, second), _ = given.inputs.items()
    one_more = first.counts.unpack() + counted(SPLIT.test[:1], forest.model).packed.unpack()

    for changed, words in (
        (replace(first, counts=one_more.pack()), "not those that it signed for"),
        (replace(first, counts=replace(first.counts, rows=second.counts.rows)), "inconsistent"),
        (replace(first, signed=None), "not the one in the log"),
        (second, "not the one in the log"),
    ):
        file.write_bytes(
            msgspec.msgpack.encode(replace(given, inputs=given.inputs | {name: changed}))
        )
        with pytest.raises(VerificationError, match=words):
            audit(forest, folder=file.parent)
    for data in (b"", b"\xc1", msgspec.msgpack.encode(replace(given, listings=given.listings[1:]))):
        file.write_bytes(data)
        with pytest.raises(VerificationError):
            audit(forest, folder=file.parent)


def test_an_audit_bundle_is_logged_warns_and_says_how_strong_it_is(forest):
    salts = [salt for pair in held(forest, "d0").signed.salts for salt in pair]
    forest.forget(["d0"])
    folder, key = bundle(forest), forest.store.folder / "coordinator.pub"
    plain, again = (verify(folder, key, recompute=each) for each in (False, True))

    page = (folder / "certificate.html").read_text()
    assert page == certificate(plain.removal, plain.assurance)
    assert all(words in page for words in ("Confidential", "4 gateways", "Recomputed: not"))
    assert "Recomputed: model 1.3" in certificate(again.removal, again.assurance)
    assert forest.store.changes.latest(0, 1)[0].action == "export_audit"
    assert holders(forest, salts) == []
    assert not any(
        name.encode() + b'"' in (folder / "witnesses.json").read_bytes() for name in ('"d0', '"d1')
    )


def test_a_network_is_witnessed_but_cannot_be_recomputed(hasty, tmp_path):
    (fleet := hasty()).forget(["d0"])
    operator(fleet).export(1, tmp_path / "plain")
    key = fleet.store.folder / "coordinator.pub"

    assert verify(tmp_path / "plain", key).assurance.witnesses == 4
    with pytest.raises(RescindError, match="only a forest"):
        bundle(fleet)
    with pytest.raises(RescindError, match="has no inputs"):
        verify(tmp_path / "plain", key, recompute=True)


def test_sigstore_verifies_our_checkpoints_and_proofs(forest):
    require(importlib.util.find_spec("sigstore"), "sigstore")
    from sigstore._internal.merkle import verify_merkle_inclusion
    from sigstore._internal.rekor.checkpoint import SignedCheckpoint
    from sigstore.errors import VerificationError as Refusal

    forest.forget(["d0"])
    (excerpt,) = json.loads((bundle(forest) / "witnesses.json").read_text())["excerpts"]
    key = load_pem_public_key((forest.store.folder / "coordinator.pub").read_bytes())
    signed = SignedCheckpoint.from_text(excerpt["checkpoint"])
    head, keyring = signed.checkpoint, SimpleNamespace(verify=lambda key_id, **s: key.verify(**s))

    key_id = hashlib.sha256(f"{head.origin}\n\x01".encode() + key.public_bytes_raw()).digest()
    signed.signed_note.verify(keyring, key_id)
    assert len(signed.signed_note.signatures) == 5
    for item in excerpt["entries"]:
        proof = SimpleNamespace(
            log_index=item["index"],
            tree_size=head.log_size,
            hashes=list(map(base64.b64decode, item["proof"])),
            root_hash=bytes.fromhex(head.log_hash),
        )
        entry = SimpleNamespace(inclusion_proof=proof, canonicalized_body=item["entry"].encode())
        verify_merkle_inclusion(SimpleNamespace(_inner=entry))
        entry.canonicalized_body += b" "
        with pytest.raises(Refusal):
            verify_merkle_inclusion(SimpleNamespace(_inner=entry))
