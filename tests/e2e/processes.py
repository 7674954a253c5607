"""Run Rescind's commands as a user does, and leave no process behind."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

_TIMEOUT_SECONDS = 180
# Not None in `sys.modules`, which scipy would take for the package.
_HIDING = """
import sys
from importlib.machinery import PathFinder

class Blind(PathFinder):
    @classmethod
    def find_spec(cls, name, *others):
        return None if name in {packages!r} else super().find_spec(name, *others)

sys.meta_path[sys.meta_path.index(PathFinder)] = Blind
"""


def until(condition, what, every=0.1):
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not (result := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"gave up waiting for {what}")
        time.sleep(every)
    return result


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


class Shell:
    """Commands run in `folder`, with this environment's `rescind` and `rescind-edge`."""

    def __init__(self, folder):
        self.folder = folder
        self._logs = {}
        self._environment = {k: v for k, v in os.environ.items() if not k.startswith("RESCIND_")}
        self._environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self._environment["RESCIND_DATA"] = str(folder / "no-data")

    def hide(self, *packages):
        """From now on commands run as if these were not installed."""
        (site := self.folder / "site").mkdir()
        (site / "sitecustomize.py").write_text(_HIDING.format(packages=packages))
        paths = filter(None, [str(site), self._environment.get("PYTHONPATH")])
        self._environment["PYTHONPATH"] = os.pathsep.join(paths)

    def run(self, line, status=0):
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", line],
            cwd=self.folder,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_SECONDS,
        )
        assert done.returncode == status, f"{line}\n{done.stdout}{done.stderr}\n{self.logs()}"
        return done

    def json(self, line):
        return json.loads(self.run(f"{line} --json").stdout)

    def refusal(self, line):
        """The one line with which the command fails."""
        done = self.run(line, status=1)
        (error,) = done.stderr.splitlines()
        assert error.startswith("error: ")
        return error

    def start(self, line):
        """In a process group of its own, as a terminal would start it."""
        log = self.folder / f"process-{len(self._logs)}.log"
        with open(log, "wb") as file:
            process = subprocess.Popen(
                ["bash", "-c", f"exec env --default-signal=INT {line}"],
                cwd=self.folder,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self._logs[process] = log
        return process

    def await_output(self, process, text):
        until(lambda: text in self.output(process) or process.poll() is not None, repr(text))
        assert text in self.output(process)

    def output(self, process):
        return self._logs[process].read_text()

    def logs(self):
        return "".join(map(self.output, self._logs))

    def stop(self, *processes):
        """Their exit statuses after SIGTERM."""
        for process in processes:
            process.terminate()
        return [process.wait(_TIMEOUT_SECONDS) for process in processes]

    def findings(self, line, status=0):
        """What `doctor` says of each link."""
        found = json.loads(self.run(f"{line} --json", status).stdout)
        return {finding["link"]: finding["verdict"] for finding in found}

    def close(self):
        for process in self._logs:
            process.kill()
            process.wait()


def serve(shell, options=""):
    process = shell.start(f"rescind serve --dir fleet {options}")
    shell.await_output(process, "Serving fleet")
    return process
