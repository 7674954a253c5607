"""The flows of a packet capture, as the installed Suricata meters them."""

import itertools
import os
import re
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import msgspec

from edge_sdk.common.readers.reading import Reading, Remarks
from edge_sdk.common.readers.sensors.connections import Connection, Log, gathered
from edge_sdk.common.readers.sensors.packets import Packet, ip_packets
from edge_sdk.common.readers.sensors.suricata import Events
from edge_sdk.common.storage.database import temporary_database
from protocol.errors import Unavailable

# Not the machine's own, whose rules and outputs are not wanted. The timeouts are the stock ones.
_CONFIGURATION = """%YAML 1.1
---
outputs:
  - eve-log:
      enabled: yes
      filename: eve.json
      types:
        - flow
flow-timeouts:
  default: {new: 30, established: 300, closed: 0}
  tcp: {new: 60, established: 600, closed: 60}
  udp: {new: 30, established: 300}
  icmp: {new: 30, established: 300}
flow:
  memcap: 512mb
stream:
  memcap: 512mb
stats:
  enabled: no
"""
_OPTIONS = ("-r", "/dev/stdin", "-k", "none", "--runmode", "single", "--disable-detection")
_RAW_IP = struct.pack("<IHH8xII", 0xA1B2C3D4, 2, 4, 2**18, 101)  # the header of such a pcap file
_RECORD = struct.Struct("<4I")
_FAULT = re.compile(r"^(E|Error): .*|error while writing.*", re.MULTILINE)
_ENDS = ("src_ip", "src_port", "dest_ip", "dest_port", "proto")


def from_capture(name: str, file: IO[bytes], reading: Reading) -> Log:
    """In the order in which they began, which a flow's line gives."""

    def rows() -> Iterator[tuple[int, Connection]]:
        events = Events(reading, link_header=0)
        with tempfile.TemporaryDirectory(prefix="rescind-") as folder:
            log = Path(folder, "eve.json")
            _meter(name, ip_packets(name, file, reading.remarks), log, reading.remarks)
            for line, event in enumerate(_in_order(log), 1):
                found = events.connection(event)
                # The id is of this run alone, and no rule was asked.
                found.origin = found.origin._replace(flow_id="", alerted="")
                yield line, found

    return Log(name, gathered(rows()), is_capture=True)


def _meter(name: str, packets: Iterator[Packet], log: Path, remarks: Remarks) -> None:
    if not (program := shutil.which("suricata")):
        raise Unavailable(
            f"{name} is a packet capture, and Suricata is needed to read it; install version 7 or "
            "later (`apt-get install suricata`, on Debian 12 with `-t bookworm-backports`)"
        )
    log.touch()
    if not (first := next(packets, None)):  # Suricata takes an empty capture for a broken one
        return
    (configuration := log.with_name("suricata.yaml")).write_text(_CONFIGURATION)
    command = [program, "-c", str(configuration), "-l", str(log.parent), *_OPTIONS]
    with open(log.with_name("output"), "w+", errors="replace") as output:
        status = _run(command, itertools.chain([first], packets), output)
        output.seek(0)
        said = output.read()
    if (fault := _FAULT.search(said)) or status:
        raise Unavailable(
            f"Suricata failed on {name} ({fault[0][:200] if fault else f'status {status}'}); "
            "it needs version 7 or later, and room in the temporary folder"
        )
    if "emergency" in said:
        remarks.note("memory", "it has too many flows at once, so Suricata ended some early")


def _run(command: list[str], packets: Iterable[Packet], output: IO[str]) -> int:
    in_utc = os.environ | {"TZ": "UTC"}  # so that its times sort as text
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=in_utc
    ) as suricata:
        try:
            assert suricata.stdin
            with suppress(BrokenPipeError), suricata.stdin as pipe:  # its output tells why
                pipe.write(_RAW_IP)
                for time, packet in packets:
                    pipe.write(
                        _RECORD.pack(*divmod(time, 10**6), len(packet), len(packet)) + packet
                    )
            return suricata.wait()
        finally:
            suricata.kill()


def _in_order(log: Path) -> Iterator[dict[str, Any]]:
    """Suricata's own order differs from run to run. A capture's flows need not fit in memory."""
    with temporary_database() as index, open(log, "rb") as lines:
        index.execute("CREATE TABLE flows (key TEXT, event BLOB)")
        for line in lines:
            event = msgspec.json.decode(line)
            key = [event["flow"]["start"], *map(event.get, _ENDS)]
            index.execute("INSERT INTO flows VALUES (?, ?)", (str(key), line))
        for (line,) in index.execute("SELECT event FROM flows ORDER BY key"):
            yield msgspec.json.decode(line)
