"""The files in `deploy/`, each checked by its own tool."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import require

ROOT = Path(__file__).parents[2]


def run(*command, cwd=ROOT):
    require(shutil.which(command[0]), command[0])
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_the_installers_pass_shellcheck():
    scripts = [*ROOT.glob("deploy/*.sh"), ROOT / "deploy/rescind-edge"]
    assert run("shellcheck", "--external-sources", *scripts).stdout == ""


@pytest.mark.parametrize("name", ["broker", "coordinator", "edge"])
def test_a_unit_is_valid_and_hardened(name, tmp_path):
    unit = tmp_path / f"rescind-{name}.service"
    text = (ROOT / "deploy/systemd" / unit.name).read_text()
    unit.write_text(text.replace("/opt/rescind", sys.prefix))
    Path(f"{unit}.d").mkdir()
    shutil.copy(ROOT / "deploy/systemd/gpu.conf", f"{unit}.d")

    assert str(tmp_path) not in run("systemd-analyze", "verify", unit).stderr
    run("systemd-analyze", "security", "--offline=true", "--threshold=25", unit)


def test_compose_is_valid_with_and_without_a_gpu():
    folder, files = ROOT / "deploy/docker", ("-f", "compose.yaml", "-f", "compose.gpu.yaml")
    plain = run("docker-compose", *files[:2], "config", cwd=folder).stdout
    with_gpu = run("docker-compose", *files, "config", cwd=folder).stdout
    assert ("nvidia" in plain, "EXTRA: server" in plain) == (False, True)
    assert ("nvidia" in with_gpu, "EXTRA: server" in with_gpu) == (True, False)
