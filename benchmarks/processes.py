"""Real processes for the suites that need them. None outlives its suite."""

import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from protocol.errors import RescindError
from protocol.transport.broker import Node


class Process:
    """Its output goes through pipes, which work even when its disk is full."""

    def __init__(
        self,
        command: Sequence[str | Path],
        on_line: Callable[[bytes], object] = lambda line: None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.log: list[bytes] = []
        self._command, self._on_line = command, on_line
        self._environment = {**os.environ, **(environment or {})}
        self.start()

    def start(self) -> None:
        pipe = subprocess.PIPE
        self.running = subprocess.Popen(
            self._command, stdin=pipe, stdout=pipe, stderr=pipe, env=self._environment
        )
        for stream, take in (
            (self.running.stdout, self._on_line),
            (self.running.stderr, self.log.append),
        ):
            threading.Thread(target=_drain, args=(stream, take), daemon=True).start()

    def tell(self, line: str) -> None:
        if self.running.stdin:
            self.running.stdin.write(f"{line}\n".encode())
            self.running.stdin.flush()

    def stop(self) -> None:
        """For a program that has children of its own to take down."""
        self.running.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.running.wait(20)
        self.close()

    def close(self) -> None:
        self.running.kill()
        self.running.wait()


def _drain(stream: IO[bytes], take: Callable[[bytes], object]) -> None:
    with stream:
        for line in stream:
            take(line)


def python(module: str, *arguments: str | Path) -> list[str | Path]:
    return [sys.executable, "-m", module, *arguments]


def mosquitto(configuration: Path, url: str) -> Process:
    """Once it listens."""
    program = shutil.which("mosquitto") or shutil.which("mosquitto", path="/usr/sbin")
    if program is None:
        raise RescindError("this suite needs Mosquitto; install it")
    broker = Process([program, "-c", configuration])
    try:
        until(lambda: listens(url), "Mosquitto", seconds=30)
    except RescindError:
        broker.close()
        raise
    return broker


def until(condition: Callable[[], object], what: str, seconds: float = 900) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise RescindError(f"gave up waiting for {what}")
        time.sleep(0.2)


def peak_memory(pid: int) -> float:
    """Resident, in MiB."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def listens(url: str) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(Node.parse(url).address) == 0
