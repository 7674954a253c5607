"""What reaches a SIEM: through the guide's rsyslog, through a rotated file, and as ECS."""

import ipaddress
import json
import re
import shutil
import socket
import subprocess
from contextlib import ExitStack, closing
from datetime import datetime
from functools import partial
from pathlib import Path

import pytest

from edge_sdk import Detection
from edge_sdk.detection.output import ECS_VERSION, Output, as_ecs
from tests.sensors import connections, write_log
from tests.support import SPLIT, require

GUIDE = Path(__file__).parents[2] / "docs/findings.md"


def test_rsyslog_ships_each_alert_as_it_was_printed(edge, folder, csv, tmp_path):
    require(rsyslogd := shutil.which("rsyslogd"), "rsyslog")
    printed = edge("detect", csv(SPLIT.test[:50]), "--explain", "--dir", folder).out
    (alerts := tmp_path / "alerts.jsonl").write_text(printed)
    with ExitStack() as stack:
        siem = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        config = re.search(r"```rsyslog\n(.*?)```", GUIDE.read_text(), re.DOTALL)[1]
        for theirs, ours in {
            "siem.example.org": "127.0.0.1",
            "514": siem.getsockname()[1],
            "/var/log/rescind/findings.json": alerts,
        }.items():
            assert f'"{theirs}"' in config
            config = config.replace(f'"{theirs}"', f'"{ours}"')
        (file := tmp_path / "rsyslog.conf").write_text(
            f'global(workDirectory="{tmp_path}")\n{config}'
        )
        shipper = stack.enter_context(subprocess.Popen([rsyslogd, "-n", "-iNONE", "-f", file]))
        stack.callback(shipper.terminate)
        siem.settimeout(30)
        connection = stack.enter_context(siem.accept()[0])
        connection.settimeout(30)
        received = stack.enter_context(connection.makefile())

        assert printed
        for line in printed.splitlines():
            heading = r"<164>1 \S+ \S+ rescind - - - "
            assert re.fullmatch(heading + re.escape(line) + "\n", received.readline())


def test_the_output_file_is_reopened_after_each_rotation(site, tmp_path):
    alerts = list(site.detect(write_log(tmp_path / "conn.log", connections(6, "Scan"))))
    with closing(Output(file := tmp_path / "out.json", "json", live=True)) as output:
        for number, alert in enumerate(alerts):
            output.write(alert)
            if number % 2:
                file.rename(tmp_path / f"out.json.{number}")
    assert [path.read_text().count("\n") for path in tmp_path.glob("out.json*")] == [2, 2, 2]


def test_a_finding_that_a_full_disk_refuses_is_logged(site, tmp_path, caplog):
    (found,) = site.find(write_log(tmp_path / "conn.log", connections(60, "Scan")))
    with closing(Output(Path("/dev/full"), "json", live=True)) as output:
        output.write(found)
    assert f"{found.id} {found.summary}" in caplog.text


def test_the_community_id_is_the_one_that_its_specification_gives():
    ends = {"src_ip": "128.232.110.120", "src_port": 34855, "dest_ip": "66.35.250.204"}
    flow = Detection(1, "Scan", 1.0, True, "1.1", "", **ends, dest_port=80, protocol="tcp")
    assert as_ecs(flow)["network"]["community_id"] == "1:LQU9qZlK+B5F3KDmev6m5PMibrg="


@pytest.mark.long
def test_ecs_output_keeps_to_the_published_schema(edge, site, tmp_path):
    require(shutil.which("npm"), "npm")
    fetch = ["npm", "pack", "--silent", f"@elastic/ecs@{ECS_VERSION}"]
    packed = subprocess.run(fetch, cwd=tmp_path, capture_output=True, text=True, check=False)
    require(not packed.returncode, "the package @elastic/ecs")
    shutil.unpack_archive(tmp_path / packed.stdout.strip(), tmp_path)
    script = "console.log(JSON.stringify(require('./package/generated/ecs_flat.js').EcsFlat))"
    schema = json.loads(subprocess.check_output(["node", "-e", script], cwd=tmp_path))
    log = write_log(tmp_path / "conn.log", connections(100, "Benign", "Scan"))
    detect = partial(edge, "detect", log, "--format", "ecs", "--dir", site._folder)
    lines = (detect("--findings").out + detect("--all", "--explain").out).splitlines()
    is_of_type = {
        "keyword": lambda value: isinstance(value, str),
        "match_only_text": lambda value: isinstance(value, str),
        "long": lambda value: isinstance(value, int),
        "ip": ipaddress.ip_address,
        "date": lambda value: datetime.fromisoformat(value).tzinfo,
    }

    def flattened(fields, prefix=""):
        for name, value in fields.items():
            if isinstance(value, dict):
                yield from flattened(value, f"{prefix}{name}.")
            else:
                yield prefix + name, value

    assert len(lines) == 101
    for document in map(json.loads, lines):
        del document["rescind"]
        fields = dict(flattened(document))
        assert {"@timestamp", "ecs.version", "network.community_id"} <= fields.keys()
        for name, value in fields.items():
            field, values = schema[name], value if isinstance(value, list) else [value]
            assert isinstance(value, list) == ("array" in field["normalize"]), name
            assert all(map(is_of_type[field["type"]], values)), name
            if allowed := field.get("allowed_values"):
                assert set(values) <= {each["name"] for each in allowed}, name
