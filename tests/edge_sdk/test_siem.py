"""The guide's rsyslog configuration, run as it is written, against a listener on loopback."""

import re
import shutil
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

from tests.support import SPLIT, require

GUIDE = Path(__file__).parents[2] / "docs/alerts.md"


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
            "/var/log/rescind/alerts.jsonl": alerts,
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
