"""A live Suricata, in a network namespace of its own, is followed through a real logrotate."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from benchmarks.simulator import Simulator
from coordinator.data.dataset import without_rows
from tests.e2e.processes import until
from tests.support import require

SENSOR = Path(__file__).parents[2] / "deploy/sensor"
DEBIANS_RULE = Path("/etc/logrotate.d/suricata")
APART = "unshare --net" + " --map-root-user" * bool(os.geteuid())
ROTATIONS = 4

# Each datagram is a flow, known by its port. It goes out until the file `enough` appears.
TRAFFIC = """
import itertools, os, socket, time
with socket.socket(type=socket.SOCK_DGRAM) as sender:
    for port in itertools.takewhile(lambda _: not os.path.exists("enough"), range(10_000, 40_000)):
        sender.sendto(b"hello", ("192.0.2.2", port))
        time.sleep(0.005)
        last = port
print("the last was", last, flush=True)
"""
GATEWAY = f"""
ip link add wan type veth peer name far
ip address add 192.0.2.1/24 dev wan
ip link set wan up && ip link set far up
ip neighbour add 192.0.2.2 lladdr 02:00:00:00:00:02 dev wan
(until grep -qs "Engine started" suricata.out; do sleep 0.1; kill -0 $$ || exit; done
 exec {sys.executable} traffic.py) &
echo $$ > suricata.pid
exec suricata -c suricata.yaml -l logs --disable-detection --af-packet=wan > suricata.out 2>&1
"""


def rule(name, folder):
    """As it is shipped, but for its paths and for how it finds Suricata."""
    text = (DEBIANS_RULE if name == "debian" else SENSOR / "logrotate.conf").read_text()
    text = re.sub(r"/var/log/[\w-]+", f"{folder}/logs", re.sub(r"(?m)^ *su .*", "", text))
    return re.sub(r".*(kill|systemctl) .*", f"kill -HUP $(cat {folder}/suricata.pid)", text)


@pytest.mark.long
@pytest.mark.parametrize("name", ["debian", "ours"])
def test_a_live_suricata_is_followed_through_logrotate(shell, tmp_path, name):
    require(all(map(shutil.which, ["suricata", "logrotate", "ip"])), "suricata, logrotate and ip")
    require(not subprocess.run([*APART.split(), "true"]).returncode, "network namespaces")
    require(DEBIANS_RULE.exists(), "Debian's rule for logrotate")
    dataset = without_rows(["Scan"])
    with closing(Simulator.create(tmp_path, dataset, seed=1, model="forest")) as fleet:
        fleet.join("gateway", dataset.flows)
        fleet.settle()
    (tmp_path / "logs").mkdir(mode=0o700)
    hurried = re.sub(r"new: \d+", "new: 1", (SENSOR / "suricata.yaml").read_text())
    files = {"suricata.yaml": hurried, "traffic.py": TRAFFIC, "rule": rule(name, tmp_path)}
    for file, text in (files | {"gateway.sh": GATEWAY}).items():
        (tmp_path / file).write_text(text)
    (tmp_path / "rule").chmod(0o644)

    detect = "rescind-edge detect logs/eve.json --follow --all --dir devices/gateway"
    follower = shell.start(f"{detect} > flows.jsonl")
    shell.await_output(follower, "waiting for")
    gateway = shell.start(f"{APART} bash -e gateway.sh")

    def ports():
        flows = map(json.loads, (tmp_path / "flows.jsonl").read_text().split("\n")[:-1])
        return [flow["dest_port"] for flow in flows if flow["dest_ip"] == "192.0.2.2"]

    for _ in range(ROTATIONS):
        until(lambda seen=len(ports()): len(ports()) > seen + 20, "more flows")  # noqa: B008
        shell.run("logrotate --force --state state rule")
    (tmp_path / "enough").touch()
    shell.await_output(gateway, "the last was")
    sent = list(range(10_000, int(shell.output(gateway).split()[-1]) + 1))
    until(lambda: sent[-1] in ports(), "the last flow")
    assert shell.stop(gateway) == [0]

    # Those that any file still has. The others were logged between a copy and its truncation.
    on_disk = shell.run("zcat --force logs/eve.json*").stdout
    kept = set(map(int, re.findall(r'"192.0.2.2","dest_port":(\d+).*}}\n', on_disk)))
    until(lambda: kept <= set(ports()), "every flow that is in a file")
    assert shell.stop(follower) == [0]
    assert len(list(tmp_path.glob("logs/eve.json.*"))) == ROTATIONS
    assert len(ports()) == len(set(ports()))
    if name == "ours":
        assert sorted(ports()) == sent
        remarks = shell.output(follower).splitlines()
        assert [
            each for each in remarks if not re.search("DETECTS NOTHING|waiting for", each)
        ] == []
    else:
        assert len(kept) > 0.9 * len(sent)
        assert "a flow logged between the two is lost" in shell.output(follower)
