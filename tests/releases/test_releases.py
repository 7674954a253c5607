"""What each release stored still opens whole."""

import json
import tarfile
from contextlib import closing

import msgspec
import numpy as np
import pytest

from benchmarks.simulator import Simulator
from coordinator import Coordinator
from coordinator.store.own_rows import CHECKS
from coordinator.store.tokens import Tokens, digest
from coordinator.training.metrics import predictions_on
from edge_sdk import Device, verify
from edge_sdk.common.cli.verify import verify_command
from protocol.wire.ticket import Ticket
from tests.places import HOST, holds_address, placed, records
from tests.releases import networks
from tests.releases.earlier import HERE, RELEASES, holds, shown
from tests.support import SPLIT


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
    for place, (_, removal) in enumerate(seen["requests"]):
        if ((removal or {}).get("erased") or {}).get("outstanding"):
            seen["requests"][place][0] = "awaiting"  # its release ended it at the first receipt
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
        final = fleet.store.requests[bundle.removal.request.number].removal
        assert (final.stage, final.is_final, bundle.removal.is_final) == (2, True, False)
        assert final.erased.found.flows > bundle.removal.erased.found.flows
        assert Device(folder / "devices/d1").add(records(placed(SPLIT.test[:5], HOST))).rows == 0
        assert fleet.train().state == "published"
        assert fleet.devices["d1"].model().digest == fleet.model.digest
        assert Tokens(fleet.store.database).find(digest((folder / "token").read_text()))
    status = Coordinator(folder / "fleet").status()
    assert (status.key.handovers, status.key.waiting, status.paused) == (1, [], ["d2"])


@pytest.mark.parametrize("release", ["0.2.0"], indirect=True)
def test_a_forest_that_sites_grew_serves_removals_and_then_moves_to_fixed_trees(release):
    operator = Coordinator(release / "forest/fleet")
    operator.schedule(None)
    with closing(Simulator(release / "forest", seed=1)) as fleet:
        fleet.settle()
        stood = sum(owned is not None for owned in fleet.store.ledger.base.trees)
        assert "fixed ones would leave out d2" in fleet.train().note  # which is paused
        operator.resume("d2")

        dropped = fleet.forget(["d3"]).removal.settings["trees_dropped"]

        assert 0 < dropped == stood - fleet.model.encoder.width
        assert predictions_on(fleet.model, SPLIT.test).macro_f1() > 45
        assert "moves it to fixed ones" in operator.status().model_advice

        assert "has moved to fixed trees" in fleet.train(hold=True).note
        fleet.promote()
        assert len(fleet.model.encoder.forest.partitions) == fleet.model.encoder.width == 32
        assert (operator.status().not_in_model, operator.status().model_advice) == ([], "")
        operator.rollback()
        assert not fleet.model.encoder.forest.partitions


@pytest.mark.parametrize("release", RELEASES[2:], indirect=True)
def test_a_forest_keeps_its_orders_checks_and_proofs(release):
    folder = release / "forest"
    operator, key = Coordinator(folder / "fleet"), folder / "fleet/coordinator.pub"

    assert verify(folder / "audit", key, recompute=True).assurance.recomputed.devices >= 2
    assert [each.name for each in operator.devices() if each.group == "north"] == ["d0", "d1"]
    assert [each.port for each in Device(folder / "devices/d3").silences()] == [22]
    with closing(Simulator(folder, seed=1)) as fleet:
        assert fleet.devices["d0"].limits.threads == 2
        assert sum(fleet.store.own_rows[CHECKS].copies) == 20


@pytest.mark.parametrize("release", RELEASES[:2], indirect=True)
def test_a_stored_exact_fleet_keeps_its_trees_until_a_class_takes_them_all(release):
    with closing(Simulator(release / "exact", seed=1)) as fleet:
        trees = fleet.model.encoder
        fleet.settle()
        assert fleet.withdraw("d3", SPLIT.devices[3][:5]).removal.settings["devices_counted_again"]
        assert fleet.model.encoder == trees

        request = fleet.forget_class("Botnet")

        assert request.removal.settings["trees_dropped"] == trees.width
        assert fleet.model.encoder.forest.partitions
        assert fleet.store.runs.values()[-1].state in ("published", "held")
        assert Coordinator(release / "exact/fleet").status().training.number == 3


def test_the_fleet_goes_on_with_its_open_request_and_trains(kept):
    with closing(Simulator(kept, seed=1)) as fleet:
        fleet.settle()
        assert fleet.store.requests[5].state == "deployed"
        assert fleet.train(1).state == "published"
        assert fleet.devices["d3"].model().digest == fleet.model.digest


def test_receipts_and_the_bundle_verify(release, kept, capsys):
    files = [*sorted(kept.glob("fleet/receipts/*.json")), kept / "bundle"]

    scopes = [verify(file, kept / "fleet/coordinator.pub").removal.request.scope for file in files]

    assert scopes == ["device", "rows", "class", "own", "device"]
    for file in files:
        verify_command("NONE")(file, kept / "fleet/coordinator.pub")
        proof = "Proof: attested only" if release.name in RELEASES[:2] else "Authentic: yes"
        assert proof in capsys.readouterr().out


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


@pytest.mark.parametrize("release", RELEASES[:2], indirect=True)
def test_its_agent_counts_as_offline_and_is_named_until_it_is_upgraded(release):
    folder = release / "exact"
    with closing(Simulator(folder, seed=1)) as fleet:
        fleet.settle()
        fleet.stop("d3")
        topics, roster = fleet.store.config.fleet.topics, fleet.service.dispatcher.roster
        old = fleet.broker.connect(topics.inbox("d3"))
        old.publish(topics.route("d3", "coordinator"), (release / "hello.packet").read_bytes())
        fleet.settle()

        assert "d3" not in roster.online | roster.current
        assert not any(isinstance(old.receive(0), bytes) for _ in range(3))
        operator = Coordinator(folder / "fleet")
        assert operator.status().old_agents == ["d3"]
        assert "Offline for an old agent: d3. Upgrade it." in str(operator.doctor())
        assert list(Device(folder / "devices/d3").detect(folder / "flows.csv"))

        fleet.start("d3")
        fleet.settle()
        assert "d3" in roster.current
        assert operator.status().old_agents == []
