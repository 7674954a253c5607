"""Device agents as real processes, none of which outlives the demo."""

import os
import subprocess
import sys
from pathlib import Path

_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_TIMEOUT_SECONDS = 10.0


class Agents:
    def __init__(self) -> None:
        self.processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, folder: Path) -> None:
        with open(folder / "agent.log", "ab") as log:
            self.processes[folder.name] = subprocess.Popen(
                [sys.executable, "-m", "edge_sdk", "run", "--dir", str(folder)],
                env=os.environ | _ONE_THREAD,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def stop(self, *names: str) -> None:
        for name in names:
            self.processes[name].terminate()
        for name in names:
            try:
                self.processes[name].wait(_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                self.processes[name].kill()
                self.processes[name].wait()
            del self.processes[name]

    def __enter__(self) -> "Agents":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(*self.processes)
