"""Fresh installs, as users make them. These tests download packages."""

import getpass
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.simulator import reconfigure
from coordinator import Coordinator
from coordinator.fleet.embedded_broker import free_address
from protocol.transport.broker import Node
from tests.e2e.processes import until
from tests.sensors import connections, write_log
from tests.site_authority import certify_localhost
from tests.support import require

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]
PROJECT = (ROOT / "pyproject.toml").read_text()
OLDEST, *_, NEWEST = re.findall(r"Python :: (3\.\d+)", PROJECT)
IMPORT_ALL = """
import edge_sdk, pkgutil, protocol
for package in (edge_sdk, protocol):
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        module.name.endswith("__main__") or __import__(module.name)
"""
# Debian's docker-compose brings the library, for the system's Python.
LIST_CONTEXT = """
import json
from docker.utils.build import exclude_paths
rules = [line.strip() for line in open(".dockerignore") if line.strip() and line[0] != "#"]
print(json.dumps(list(exclude_paths(".", rules, "deploy/docker/coordinator.Dockerfile"))))
"""


def lowest_versions():
    """A line of constraints for each of the device's requirements."""
    listed = re.search(r"^dependencies = \[(.*?)^\]", PROJECT, re.DOTALL | re.MULTILINE)[1]
    required = re.findall(r'^ *"(.+)",', listed, re.MULTILINE)
    return "".join("{}=={}\n".format(*re.match(r"(.+)>=([\d.]+)", r).groups()) for r in required)


def install(shell, python, constraints, package):
    """Returns what to put before a program's name to run it from there, and from there alone."""
    found = subprocess.run(f"{python} -m ensurepip --version", shell=True, capture_output=True)
    require(found.returncode == 0, python)
    shell.run(f"{python} -m venv fresh")
    prefix = f"env -u PYTHONPATH {shell.folder}/fresh/bin/"
    shell.run(f"{prefix}pip install -q --no-compile -c {constraints} '{package}'")
    return prefix


def copy_as_docker_would(source):
    """The files that `COPY . /source` takes, as judged by Docker's own client library."""
    require(shutil.which("docker-compose"), "docker-compose")
    listing = subprocess.check_output(["/usr/bin/python3", "-c", LIST_CONTEXT], cwd=ROOT)
    for name in json.loads(listing):
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    return source


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
def test_the_device_install_does_all_of_a_gateways_work(
    version, shell, start_mosquitto, mosquitto, templates, tmp_path
):
    constraints = ROOT / "constraints.txt"
    if version == OLDEST:
        (constraints := tmp_path / "lowest.txt").write_text(lowest_versions())
    fresh = install(shell, f"python{version}", constraints, ROOT)
    shell.run(f"{fresh}python -c '{IMPORT_ALL}'")

    grow_a_forest_behind_a_sites_authority(shell, f"{fresh}rescind-edge", start_mosquitto)
    train_and_leave_a_network(shell, f"{fresh}rescind-edge", mosquitto, templates)
    assert "Traceback" not in shell.logs()


def grow_a_forest_behind_a_sites_authority(shell, edge, start_mosquitto):
    folder, port = shell.folder, Node.parse(free_address()).port
    certify_localhost(folder)
    url, authority = f"mqtts://localhost:{port}", folder / "site-ca.pem"
    fleet = Coordinator.create(folder / "fleet", classes=["Scan"], broker=url, broker_ca=authority)
    (folder / "site.conf").write_text(
        f"user {getpass.getuser()}\nlistener {port} 127.0.0.1\nrequire_certificate true\n"
        "certfile site.pem\nkeyfile site.key\ncafile fleet/broker/ca.pem\nallow_anonymous true\n"
    )
    start_mosquitto("site.conf", url)
    write_log(folder / "eve.json", connections(400, "Benign", "Scan"), "eve")
    write_log(folder / "conn.log", later := connections(50, "Benign", "Scan", first=400))

    with fleet:
        fleet.enroll("north", into=folder)
        shell.run(f"{edge} join north.ticket --dir north")
        shell.run(f"{edge} add eve.json --alerts eve.json --dir north")
        agent = shell.start(f"{edge} run --dir north")
        until(lambda: fleet.devices()[0].rows, "its rows")
        assert fleet.train().state == "published"
        until(lambda: not fleet.status().unconfirmed, "the model")
        lines = shell.run(f"{edge} detect conn.log --all --dir north").stdout.splitlines()
        assert [json.loads(line)["class"] for line in lines] == [each.kind for each in later]
        assert set(shell.findings(f"{edge} doctor --dir north").values()) == {"ok"}
        shell.run(f"{edge} withdraw --yes --dir north")
    shell.run(f"{edge} verify north/receipts/request-1.json --strict --dir north")
    assert shell.stop(agent) == [0]


def train_and_leave_a_network(shell, edge, broker, templates):
    """The canary test is repeated there, so both installs must compute alike."""
    copy = shutil.copytree(templates / "trained", shell.folder / "network")
    reconfigure(copy, broker=broker)
    with Coordinator(copy / "fleet") as fleet:
        shell.start(f"{edge} run --dir network/devices/d0")
        until(lambda: fleet.status().online, "the agent")
        assert len(fleet.train(rounds=1).curve) == 1
        receipt = fleet.forget(devices=["d1"], compromised=True).receipt
    model = copy / "fleet/model.rescind"
    verified = shell.json(f"{edge} verify {receipt} --model {model} --dir network/devices/d0")
    assert [retest["passed"] for retest in verified["retests"]] == [True]


def test_the_files_that_the_image_copies_write_a_report(shell, tmp_path):
    source = copy_as_docker_would(tmp_path / "source")
    fresh = install(shell, sys.executable, source / "constraints.txt", f"{source}[server]")
    shutil.rmtree(source)

    founded = shell.json(f"{fresh}rescind init fleet --classes Scan --broker embedded")
    shell.run(f"{fresh}rescind report --out report.html --dir fleet")

    assert founded["fleet"] in (tmp_path / "report.html").read_text()
    (packages,) = tmp_path.glob("fresh/lib/*/site-packages")
    tracked = shell.run(f"git -C {ROOT} ls-files coordinator edge_sdk protocol").stdout.splitlines()
    assert [name for name in tracked if not (packages / name).exists()] == []
