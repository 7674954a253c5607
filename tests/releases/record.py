"""Record what this release stores and says: `python -m tests.releases.record`, once a release.

The flows are synthetic, and the keys in the archive protect nothing.
"""

import dataclasses
import shutil
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import msgspec
from msgspec.structs import replace

from benchmarks.simulator import Simulator, reconfigure
from coordinator import Coordinator
from coordinator.data.dataset import write_flows
from coordinator.store.queries import Calibration, Count
from edge_sdk import Device
from protocol.receipts.selector import Selector
from protocol.release import RELEASE
from protocol.transport.memory import Faults
from protocol.wire import chunks
from protocol.wire.channel import Channel
from protocol.wire.steps import Survey
from tests.coordinator.probes import forest_fleet, operator, small_forests
from tests.places import HOST, placed
from tests.releases import networks
from tests.releases.earlier import shown
from tests.support import DATASET, RECIPE, SPLIT, new_token

HERE = Path(__file__).parent


def shortened(value):
    """Tensors and receipts are cut, since only the messages' form is kept here."""
    if isinstance(value, dict):
        return {key: shortened(item) for key, item in value.items()}
    if isinstance(value, list):
        return [shortened(item) for item in value]
    return value[:64] if isinstance(value, bytes) else value


def found(folder, model, own_rows, device_rows):
    own = dataclasses.replace(DATASET, flows=SPLIT.coordinator[:own_rows])
    recipe = replace(RECIPE, gradient_rounds=0 if model == "exact" else 2)
    fleet = Simulator.create(folder, own, seed=1, model=model, recipe=recipe)
    for number, rows in enumerate(SPLIT.devices):
        fleet.join(f"d{number}", rows[:device_rows])
    fleet.train(1 if model == "exact" else 16)
    return fleet


def record_fleet(folder, model):
    with closing(found(folder, model, own_rows=400, device_rows=80)) as fleet:
        Coordinator(folder / "fleet").backup(folder / "backup")
        fleet.forget(["d0"])
        fleet.withdraw("d1", SPLIT.devices[1][:10])
        fleet.forget_class("Scan")
        own = write_flows(folder / "flows.csv", DATASET.schema, SPLIT.coordinator[:10])
        Coordinator(folder / "fleet").remove_rows(own, wait=False)
        fleet.settle()
        Coordinator(folder / "fleet").limit_false_alarms(10)
        fleet.train(1)
        fleet.intake.forget_devices(["d2"], method="auto", compromised=False, strict=False)
    reconfigure(folder, broker="mqtts://127.0.0.1:8883")
    shutil.rmtree(folder / "fleet/broker")  # it names this folder, and `serve` writes it again
    Coordinator(folder / "fleet").enroll("new", into=folder)
    Coordinator(folder / "fleet").export(1, folder / "bundle")
    shutil.rmtree(folder / "fleet/broker")
    note_what_is_shown(folder)


def record_forest(folder):
    """With an erasure that d1 still owes, a second key, a paused device, a schedule, a token, a
    group with an order, a silence, attacks that are kept as checks, and an audit bundle.
    """
    sites = [placed(rows[:240], HOST, "198.51.100.7", "198.51.100.8") for rows in SPLIT.devices]
    with (
        small_forests(),
        closing(forest_fleet(folder, sites)) as fleet,
    ):
        fleet.train()
        fleet.service.answer_query(Calibration(10))
        fleet.service.answer_query(Count(Selector.of(bytes(16), [HOST]), list(fleet.devices)))
        operator(fleet).group("north", "d0", "d1")
        operator(fleet).limit(group="north", threads=2)
        attacks = SPLIT.test[SPLIT.test.labels == "Scan"][:20]
        checks = write_flows(folder / "checks.csv", DATASET.schema, attacks)
        operator(fleet).add_rows(checks, check_only=True)
        Device(fleet.folder / "devices/d3").silence("203.0.113.0/24", port=22)
        fleet.settle()
        fleet.stop("d1")
        operator(fleet).erase([HOST], keep_out=True, reference="case 7", wait=False)
        fleet.settle()
        operator(fleet).rotate_key()
        operator(fleet).pause("d2")
        operator(fleet).schedule("24h")
        fleet.settle()
        operator(fleet).export(1, fleet.folder / "bundle")
        operator(fleet).export(1, fleet.folder / "audit", audit=True)
        (fleet.folder / "token").write_text(new_token(fleet.store.folder, "reader", "viewer"))
    note_what_is_shown(fleet.folder)
    fleet.folder.rename(folder / "forest")


def note_what_is_shown(folder):
    flows = write_flows(folder / "flows.csv", DATASET.schema, SPLIT.test[:20])
    detections = list(Device(folder / "devices/d3").detect(flows, keep_benign=True))
    (folder / "id").write_text(detections[0].id)
    (folder / "seen.json").write_bytes(msgspec.json.encode(shown(folder)))


def talk(folder):
    """Every step of the transformer's, over a link that is bad enough to need every message."""
    with closing(found(folder, "edge", own_rows=1000, device_rows=1000)) as fleet:
        fleet.withdraw("d0")
        fleet.forget(["d1"], method="feddam")
        fleet.broker.faults = Faults(drop=0.2)
        fleet.service.env.ask({"d2": Survey("none")}, bytes, seed=0)
        with (
            patch.object(chunks, "CHUNK_SIZE", 2000),
            patch("protocol.wire.channel.CHUNK_SIZE", 2000),
        ):
            fleet.train(3)


def main():
    messages, steps, send, publish = {}, {}, Channel.send, Channel._publish

    def note(plain):
        message = msgspec.msgpack.decode(plain)
        if "step" in message:
            steps[message["id"]] = message["step"]["t"]
        step = (
            steps.get(message.get("id", message.get("task")))
            if message["t"] in ("task", "result")
            else ""
        )
        fullest = messages.setdefault(f"{message['t']} {step}".strip(), shortened(message))
        if len(message) > len(fullest):
            fullest.update(shortened(message))

    def sending(channel, recipient, message):
        note(msgspec.msgpack.encode(message))
        send(channel, recipient, message)

    def publishing(channel, recipient, plain):
        note(plain)
        publish(channel, recipient, plain)

    with tempfile.TemporaryDirectory() as name, patch("socket.gethostname", lambda: "gateway"):
        kept = Path(name) / "kept"
        kept.mkdir()
        with patch.multiple(Channel, send=sending, _publish=publishing):
            record_fleet(kept / "network", "tests.models:tiny")
            with small_forests():
                record_fleet(kept / "exact", "exact")
            record_forest(kept)
            talk(Path(name) / "talk")
        (kept / "messages.msgpack").write_bytes(msgspec.msgpack.encode(messages))
        built_in = {name: networks.answers(name).tolist() for name in networks.SHAPES}
        (kept / "networks.json").write_bytes(msgspec.json.encode(built_in))
        with closing(Simulator.copy_of(kept / "exact", Path(name) / "copy", seed=1)) as fleet:
            codec = fleet.agents["d3"].channel.codec
            hello = msgspec.msgpack.encode(messages["hello"])
            (kept / "hello.packet").write_bytes(codec.wrap("coordinator", hello))
        for part, members in (
            ("network", ["network", "messages.msgpack", "networks.json"]),
            ("exact", ["exact", "hello.packet"]),
            ("forest", ["forest"]),
        ):
            with tarfile.open(HERE / f"{RELEASE}-{part}.tar.xz", "x:xz") as archive:
                for member in members:
                    archive.add(kept / member, member, filter=anonymous)
    print("recorded", sorted(messages))


def anonymous(entry):
    entry.uid = entry.gid = 0
    entry.uname = entry.gname = ""
    return entry


if __name__ == "__main__":
    main()
