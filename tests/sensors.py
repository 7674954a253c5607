"""Made-up connections, as each sensor would log them."""

import json
import random
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, timezone

import numpy as np

from coordinator.data.dataset import without_rows
from edge_sdk.common.readers.sources import read
from protocol.model.encoder import Flows

FIELDS = (
    "ts uid id.orig_h id.orig_p id.resp_h id.resp_p proto service duration orig_bytes resp_bytes "
    "conn_state history orig_pkts orig_ip_bytes resp_pkts resp_ip_bytes"
)
ZEEK_HEADING = "#separator \\x09\n#path\tconn\n#fields\t" + FIELDS.replace(" ", "\t") + "\n"


@dataclass(frozen=True)
class Connection:
    number: int
    kind: str
    port: int
    duration: float
    packets: tuple[int, int]
    sizes: tuple[int, int]
    host: str = ""  # in place of the usual source of its kind
    peer: str = "192.0.2.1"
    pace: float = 1.0  # seconds from one number to the next

    @property
    def answered(self):
        return self.packets[1] > 0

    @property
    def start(self):
        return 1_700_000_000.25 + self.number * self.pace

    @property
    def source(self):
        return self.host or ("10.0.0.7" if self.kind == "Benign" else "10.0.0.66")

    def record(self):
        values = (
            self.start, f"C{self.number}", self.source, 40_000, self.peer, self.port, "tcp",
            "ssl" if self.answered else None, self.duration, 0, 0,
            *(("SF", "ShADadFf") if self.answered else ("S0", "S")),
            self.packets[0], self.sizes[0], self.packets[1], self.sizes[1],
        )  # fmt: skip
        return dict(zip(FIELDS.split(), values, strict=True))

    def tsv(self):
        return "\t".join("-" if x is None else str(x) for x in self.record().values()) + "\n"

    def json(self):
        return json.dumps({k: v for k, v in self.record().items() if v is not None}) + "\n"

    def eve(self):
        """Its alert, if it is an attack, and then its flow."""
        start = datetime.fromtimestamp(self.start, timezone(timedelta(hours=2)))
        common = {
            "flow_id": 2**50 + self.number, "src_ip": self.source, "src_port": 40_000,
            "dest_ip": self.peer, "dest_port": self.port, "proto": "TCP",
        }  # fmt: skip
        flow = {
            "start": f"{start:%Y-%m-%dT%H:%M:%S.%f%z}",
            "end": f"{start + timedelta(seconds=self.duration):%Y-%m-%dT%H:%M:%S.%f%z}",
            "alerted": self.kind != "Benign",
        }
        for way, packets, size in zip(
            ("toserver", "toclient"), self.packets, self.sizes, strict=True
        ):
            flow |= {f"pkts_{way}": packets, f"bytes_{way}": size + 14 * packets}
        flags = ("1b", "1b") if self.answered else ("02", "00")
        events = [{"event_type": "alert", "alert": {"category": self.kind}}] * flow["alerted"]
        events.append(
            {
                "event_type": "flow",
                "app_proto": "tls" if self.answered else "failed",
                "flow": flow,
                "tcp": dict(zip(("tcp_flags_ts", "tcp_flags_tc"), flags, strict=True)),
            }
        )
        return "".join(json.dumps(common | event) + "\n" for event in events)


def connections(count, *kinds, first=0, **others):
    dice, made = random.Random(first), []
    for number in range(first, first + count):
        kind = dice.choice(kinds)
        packets = {
            "Benign": (dice.randint(5, 40), dice.randint(5, 40)),
            "Scan": (dice.randint(1, 2), 0),
            "Flood": (dice.randint(500, 900), 0),
        }[kind]
        sizes = tuple(n * dice.randint(40, 900) for n in packets)
        port = dice.randint(1, 9000) if kind == "Scan" else 443
        made.append(Connection(number, kind, port, dice.randint(1, 9000) / 1000, packets, sizes))
    return [replace(each, **others) for each in made]


def write_log(path, made, form="tsv"):
    path.parent.mkdir(exist_ok=True)
    path.write_text(ZEEK_HEADING * (form == "tsv") + "".join(getattr(c, form)() for c in made))
    return path


def zeek_row(port, protocol, service, duration, history, *counts):
    """Under `ZEEK_HEADING`."""
    ends = "192.0.2.1", 40_000, "192.0.2.2", port
    cells = 1_700_000_000, "C", *ends, protocol, service, duration, 0, 0, "OTH", history, *counts
    return "\t".join(map(str, cells)) + "\n"


def read_log(path, made):
    """As flows of a fleet that reads sensors, labelled by their kinds."""
    batches = read(write_log(path, made), without_rows(["Scan"]).schema)
    flows = Flows.concatenate([batch.with_origins() for batch in batches])
    return replace(flows, labels=np.array([each.kind for each in made], object))
