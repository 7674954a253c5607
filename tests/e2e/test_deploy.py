"""The files in `deploy/`, each checked by its own tool."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from coordinator.fleet.embedded_broker import free_address
from coordinator.fleet.pki import broker_files
from edge_sdk.common.readers.sensors import connections
from tests.support import require

ROOT = Path(__file__).parents[2]


def run(*command, cwd=ROOT):
    require(shutil.which(command[0]), command[0])
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_the_installers_pass_shellcheck():
    scripts = [*ROOT.glob("deploy/*.sh"), *ROOT.glob(".ci/*"), ROOT / "deploy/rescind-edge"]
    assert run("shellcheck", "--external-sources", *scripts).stdout == ""


@pytest.mark.parametrize("name", ["broker", "coordinator", "edge", "sensor", "purge"])
def test_a_unit_is_valid_and_hardened(name, tmp_path):
    unit = tmp_path / f"rescind-{name}.service"
    text = (ROOT / "deploy/systemd" / unit.name).read_text()
    unit.write_text(text.replace("/opt/rescind", sys.prefix))
    if name in ("coordinator", "edge"):
        Path(f"{unit}.d").mkdir()
        shutil.copy(ROOT / "deploy/systemd/gpu.conf", f"{unit}.d")
    if name == "edge":
        text = (ROOT / "deploy/systemd/follow.conf").read_text()
        Path(f"{unit}.d/follow.conf").write_text(text.replace("/opt/rescind", sys.prefix))

    assert str(tmp_path) not in run("systemd-analyze", "verify", unit).stderr
    run("systemd-analyze", "security", "--offline=true", "--threshold=25", unit)


def test_the_timer_and_its_rotation_are_valid():
    units = sorted(ROOT.glob("deploy/systemd/rescind-rotate.*"))
    assert "rescind-rotate" not in run("systemd-analyze", "verify", *units).stderr


def test_our_suricata_names_the_services_that_the_features_use_and_no_others():
    listed = run("suricata", "-c", "deploy/sensor/suricata.yaml", "--list-app-layer-protos").stdout
    named = set(listed.rpartition("=\n")[2].split())
    assert named - connections._ZEEK_ONLY == set(connections._SERVICES) - connections._ZEEK_ONLY


def test_compose_is_valid_with_and_without_a_gpu():
    folder, files = ROOT / "deploy/docker", ("-f", "compose.yaml", "-f", "compose.gpu.yaml")
    plain = run("docker-compose", *files[:2], "config", cwd=folder).stdout
    with_gpu = run("docker-compose", *files, "config", cwd=folder).stdout
    assert ("nvidia" in plain, "EXTRA: server" in plain) == (False, True)
    assert ("nvidia" in with_gpu, "EXTRA: server" in with_gpu) == (True, False)


@pytest.mark.parametrize("name", ["fleet", 'a "fleet" {of,} [odd]* names\\@{HOME}'])
def test_apparmor_takes_the_rules_for_a_fleets_folder(name, tmp_path):
    profile = tmp_path / "profile"
    profile.write_text(
        f"profile mosquitto {{\n{broker_files.apparmor_rules(tmp_path / name, 'pid')}}}\n"
    )
    run("apparmor_parser", "--skip-kernel-load", "--skip-cache", profile)


def test_doctor_says_how_to_let_a_confined_mosquitto_in(found, tmp_path, monkeypatch):
    fleet = found(free_address().replace("mqtt:", "mqtts:"))
    monkeypatch.setattr(broker_files, "APPARMOR_PROFILES", tmp_path)

    def warnings():
        return [finding.detail for finding in fleet.doctor() if finding.link == "AppArmor"]

    assert warnings() == []
    (tmp_path / "mosquitto").touch()
    assert f"tee -a {tmp_path}/local/mosquitto" in warnings()[0]

    (tmp_path / "local").mkdir()
    shutil.copy("fleet/broker/apparmor", "local/mosquitto")
    assert warnings() == []


# Stands in for Python's pip, for uv and for nvidia-smi, on a machine that has what $HAS lists.
STAND_IN = """#!/bin/bash
case "${0##*/} $*" in
nvidia-smi*) [[ $HAS == *gpu* ]] ;;
python*--target*) mkdir "$6/bin" && cp "$0" "$6/bin/uv" ;;
python*+cpu) [[ $HAS == *mirror* ]] && echo cpu ;;
uv*"--torch-backend cpu"*) [[ $HAS == *internet* ]] && echo cpu ;;
python*torch===*) echo cuda ;;
esac
"""


@pytest.mark.parametrize(
    ("wanted", "machine_has", "taken", "said"),
    [
        ("auto", "internet", "cpu", "taking the CPU build"),
        ("auto", "mirror", "cpu", "taking the CPU build"),
        ("auto", "", "cuda", "out of reach, so taking the CUDA build, about 2.7 GB"),
        ("auto", "internet,gpu", "cuda", "taking the CUDA build, about 2.7 GB"),
        ("cuda", "internet", "cuda", "taking the CUDA build, about 2.7 GB"),
        ("cpu", "internet,gpu", "cpu", "taking the CPU build"),
        ("cpu", "", "", "PIP_FIND_LINKS"),
    ],
)
def test_cuda_is_taken_for_a_gpu_on_request_or_as_a_last_resort(
    wanted, machine_has, taken, said, shell, tmp_path
):
    for program in ("python", "nvidia-smi"):
        (tmp_path / program).write_text(STAND_IN)
        (tmp_path / program).chmod(0o755)

    done = shell.run(
        f"PATH={tmp_path}:$PATH HAS={machine_has} {ROOT}/deploy/install-torch.sh python {wanted}",
        status=0 if taken else 1,
    )

    assert (done.stdout.strip(), said in done.stderr) == (taken, True)
