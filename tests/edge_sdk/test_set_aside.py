"""A restored coordinator may lack a class, or give its index to another. No row goes for that."""

import shutil
from contextlib import closing

import pytest
from msgspec.structs import replace

from coordinator.store.folder import Store
from edge_sdk.common.readers.flows import Batch
from edge_sdk.common.storage.layout import MODEL_FILE
from edge_sdk.store import folder as stores
from edge_sdk.store import withdrawing
from edge_sdk.store.folder import DeviceStore
from protocol.crypto.keys import Identity
from protocol.errors import StorageFault
from protocol.model.manifest import Model
from protocol.model.tensors import Tensor
from tests.edge_sdk.test_device import mappings
from tests.places import unplaced
from tests.support import DATASET, SPLIT

HELD, WORMS, FIRST = SPLIT.devices[0], SPLIT.devices[1][:300], len(DATASET.classes.names)


@pytest.fixture
def store(folder):
    return DeviceStore(folder)


@pytest.fixture
def install(store, templates, tmp_path):
    """install("A", "B") puts a model in service that has these classes after the usual ones."""
    base = store.model()
    signer = Identity(signer_of(templates, tmp_path))

    def put_in_service(*added, masked=()):
        classes = replace(base.classes, names=[*base.classes.names, *added], masked=list(masked))
        model = Model.release(
            signer, fleet=base.manifest.fleet, version=base.version, network="edge",
            classes=classes, graphs=base.graphs, encoder=base.encoder,
            weights=Tensor.encode(base.weights, "float16"),
        )  # fmt: skip
        store.install(model)

    return put_in_service


def signer_of(templates, tmp_path):
    fleet = Store(shutil.copytree(templates / "trained/fleet", tmp_path / "fleet"))
    with closing(fleet.database):
        return fleet.config.secret


@pytest.fixture(autouse=True)
def _worms(device, install):
    install("Worm")
    device.add(mappings(WORMS), label="Worm")


def in_training(store):
    """Rows by class, as each way of reading them finds them."""
    model, rows = store.model(), store.rows
    classes = len(model.classes.names)
    sides = [rows.examples(model.encoder, held_out=side) for side in (False, True)]
    counts = rows.counts(classes, training_only=False)
    assert counts == sum(side.counts(classes) for side in sides).tolist()
    assert counts == [sum(c.sum() for _, c in rows.pages(index)) for index in range(classes)]
    assert sum(counts[:FIRST]) == len(HELD)
    return counts[FIRST:]


def test_rows_wait_for_their_class_and_return_under_its_new_index(
    edge, folder, device, store, install
):
    install()
    assert (in_training(store), device.status().set_aside) == ([], {"Worm": 300})
    assert "their class again: 300 Worm" in edge("status", "--dir", folder).out

    install("7")
    device.add(mappings(SPLIT.devices[2][:20]), label="7")
    assert (in_training(store), device.status().set_aside) == ([20], {"Worm": 300})

    install("7", "worm")
    assert (in_training(store), device.status().set_aside) == ([20, 300], {})
    assert device.add(mappings(WORMS), label="Worm") == unplaced(0, 300, 0)


def test_only_its_own_name_forgets_a_class(device, store, install):
    install("Other", masked=[FIRST])
    assert device.status().set_aside == {"Worm": 300}

    install("Other", "Worm", masked=[FIRST, FIRST + 1])
    assert store.rows.total() == len(HELD)


def test_rows_that_are_set_aside_can_be_withdrawn_and_are_wiped(device, store, install):
    install()
    name = withdrawing.withdraw_rows(store, [Batch("", WORMS[:100], list(range(100)))])
    assert device.status().set_aside == {"Worm": 200}
    store.wipe_withdrawn(name)

    assert store.withdrawals[withdrawing.withdraw_device(store)].withdrawal.rows == len(HELD) + 200
    store.wipe()
    assert store.rows.total() == 0


def test_a_lost_model_file_or_a_failed_install_mislabels_nothing(store, install, monkeypatch):
    def full_disk(*_):
        raise StorageFault("no room")

    with monkeypatch.context() as patch:
        patch.setattr(stores, "write_atomically", full_disk)
        with pytest.raises(StorageFault):
            install("Other", "Worm")
    assert in_training(store) == [300]

    (store.folder / MODEL_FILE).unlink()
    install("Other", "Worm")
    assert in_training(store) == [0, 300]


@pytest.mark.parametrize(
    ("masked", "added", "aside"),
    [([], unplaced(20, 0, 0), 320), ([FIRST + 1], unplaced(0, 0, 20), 0)],
)
def test_a_model_that_arrives_during_an_add_decides_by_name(device, install, masked, added, aside):
    def flows():
        yield from mappings(SPLIT.devices[2][:20])
        install("Other", *["Worm"] * len(masked), masked=masked)

    assert device.add(flows(), label="Worm") == added
    status = device.status()
    assert (sum(status.rows.values()), status.set_aside.get("Worm", 0)) == (len(HELD), aside)


def test_rows_that_are_added_during_an_install_do_not_outlive_their_class(
    device, store, install, monkeypatch
):
    late, scrub = [SPLIT.devices[2][:20]], store.database.scrub

    def add_and_scrub(**options):
        if late:
            assert device.add(mappings(late.pop()), label="Worm").rows == 20
        scrub(**options)

    monkeypatch.setattr(store.database, "scrub", add_and_scrub)
    install("Worm", masked=[FIRST])
    assert (late, store.rows.total()) == ([], len(HELD))
