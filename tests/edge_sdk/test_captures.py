"""Packet captures, and what a real Suricata logs of them."""

import gzip
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from benchmarks.simulator import Simulator
from coordinator import Coordinator
from coordinator.data.dataset import load_dataset
from edge_sdk import Device
from edge_sdk.common.readers.flows import read_flows
from edge_sdk.common.readers.sensors.connections import CATEGORICAL, NUMERIC
from edge_sdk.common.readers.sensors.suricata import SETTING
from protocol.errors import RescindError
from protocol.model.encoder import Schema
from tests import packets
from tests.packets import pcap, pcapng
from tests.sensors import ZEEK_HEADING, zeek_row
from tests.support import require

SCHEMA = Schema(NUMERIC, CATEGORICAL, "label")
SENSOR = Path(__file__).parents[2] / "deploy/sensor/suricata.yaml"
MIXTURE = packets.mixture()
# As Zeek's manual says that it logs them: port, protocol, service, duration, history and counts.
AS_ZEEK = [
    (80, "tcp", "http", 0.008, "ShADadFf", 6, 277, 4, 300),
    (8080, "tcp", "http", 0.008, "ShADadFf", 6, 397, 4, 380),
    (1, "tcp", "-", 0.001, "Sr", 1, 40, 1, 40),
    (2, "tcp", "-", 0.001, "Fr", 1, 40, 1, 40),
    (3, "tcp", "-", 0.001, "Fr", 1, 40, 1, 40),
    (4, "tcp", "-", "-", "R", 1, 40, 0, 0),
    (53, "udp", "dns", "-", "D", 1, 57, 0, 0),
    (5353, "udp", "dns", "-", "D", 1, 57, 0, 0),
    (0, "icmp", "-", "-", "-", 1, 60, 0, 0),
]


@pytest.fixture(autouse=True)
def _suricata(monkeypatch):
    require(shutil.which("suricata"), "suricata")
    monkeypatch.delenv(SETTING, raising=False)


def features(path):
    return sorted(
        numbers + words
        for batch in read_flows(path, SCHEMA)
        for numbers, words in zip(
            batch.flows.numbers.tolist(), batch.flows.words.tolist(), strict=True
        )
    )


@pytest.fixture
def saved(tmp_path):
    def save(data, name="capture"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return save


@pytest.fixture
def expected(saved):
    return features(saved((ZEEK_HEADING + "".join(zeek_row(*c) for c in AS_ZEEK)).encode(), "zeek"))


def logged(capture):
    """By a Suricata that sees the frames themselves."""
    command = ["suricata", "-c", SENSOR, "-r", capture, "-l", capture.parent, "-k", "none"]
    subprocess.run([*command, "--disable-detection"], check=True, capture_output=True)
    return capture.with_name("eve.json")


@pytest.mark.parametrize(
    ("framing", "setting"),
    [("ethernet", ""), ("vlan", ""), ("raw", "raw"), ("cooked", "cooked"), ("pppoe", "pppoe")],
)
def test_suricatas_log_of_any_link_layer_gives_zeeks_features(
    saved, expected, monkeypatch, framing, setting
):
    monkeypatch.setenv(SETTING, setting)
    assert features(logged(saved(pcap(MIXTURE, framing)))) == expected


@pytest.mark.parametrize("framing", ["raw", "cooked", "pppoe"])
def test_a_log_of_another_link_layer_asks_for_the_setting(saved, caplog, framing):
    features(logged(saved(pcap(MIXTURE, framing))))
    assert SETTING in caplog.text


CAPTURES = {
    **{framing: pcap(MIXTURE, framing) for framing in packets.FRAMINGS},
    "big-endian, in nanoseconds": pcap(MIXTURE, order=">", ticks=10**9),
    "pcapng of several interfaces": pcapng(MIXTURE, "vlan", "raw", "cooked"),
    "packed.gz": gzip.compress(pcap(MIXTURE)),
    "with other frames": pcap(MIXTURE) + pcap([bytes(28)], "raw")[24:],
}


@pytest.mark.parametrize("form", CAPTURES)
def test_a_capture_of_any_form_gives_zeeks_features(saved, expected, form):
    assert features(saved(CAPTURES[form], form)) == expected


def test_a_captures_flows_come_in_order_with_their_places(saved):
    (batch,) = read_flows(saved(pcap(MIXTURE)), SCHEMA)
    assert [int(origin.dest_port) for origin in batch.origins] == [each[0] for each in AS_ZEEK]
    ends = bytes([192, 0, 2, 1]), bytes([192, 0, 2, 2])
    assert tuple(batch.with_origins().origins[0]) == (packets.START * 10**6, *ends)


def test_packets_that_were_captured_in_part_keep_their_sizes(saved, expected, caplog):
    found = features(saved(pcap(MIXTURE, kept=80)))
    assert [each[: len(NUMERIC)] for each in found] == [each[: len(NUMERIC)] for each in expected]
    assert "captured in part" in caplog.text


def test_a_capture_that_is_cut_short_is_read_with_a_warning(saved, caplog):
    assert len(features(saved(pcap(MIXTURE)[:-5]))) == len(AS_ZEEK) - 1
    assert "ends in the middle of a packet" in caplog.text
    assert features(saved(pcap([]))) == []


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (pcap(MIXTURE)[:20] + b"\x7f\0\0\0" + pcap(MIXTURE)[24:], "link type 127"),
        (pcap(MIXTURE) + b"\xff" * 64, "damaged capture"),
        (pcapng(MIXTURE, "raw") + b"\x06\0\0\0" + bytes(64), "damaged capture"),
    ],
    ids=["radio", "pcap", "pcapng"],
)
def test_a_capture_that_cannot_be_read_is_refused_with_its_cause(saved, data, cause):
    with pytest.raises(RescindError, match=cause):
        features(saved(data))


def test_without_suricata_the_error_says_what_to_install(saved, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(RescindError, match="apt-get install suricata"):
        features(saved(pcap(MIXTURE)))


@pytest.mark.long
def test_a_fleet_is_founded_taught_and_questioned_with_captures(saved, tmp_path):
    def capture(name, make, ports):
        return saved(pcap([packet for port in ports for packet in make(port)]), f"{name}.pcap")

    quiet, scan = (
        capture("Benign", packets.web, range(40)),
        capture("Scan", packets.probe, range(40)),
    )
    dataset = load_dataset([quiet, scan])
    assert (dataset.classes.names, len(dataset.flows)) == (["Benign", "Scan"], 80)
    with closing(Simulator.create(tmp_path, dataset, seed=1, model="forest")) as fleet:
        fleet.join("gateway", dataset.flows[:0])
        device, later = (
            Device(tmp_path / "devices/gateway"),
            capture("later", packets.probe, range(50, 90)),
        )
        assert device.add(later, label="Scan").rows == 40
        fleet.train()
    assert [found.label for found in device.detect(later)] == ["Scan"] * 40
    blamed = Coordinator(tmp_path / "fleet").blame(later, should_be="Benign")
    assert blamed.flows == 40
