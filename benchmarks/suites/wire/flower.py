"""Real Flower over the same links, from an environment of its own that `RESCIND_FLOWER` names."""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.processes import Process, listens, until
from benchmarks.proxy import Line, proxy
from benchmarks.suites.wire import links
from benchmarks.suites.wire.links import Link
from benchmarks.suites.wire.rounds import DEVICES
from benchmarks.workspace import Figures
from coordinator.fleet.embedded_broker import free_address
from coordinator.store.authority import LIFETIME, Authority
from coordinator.store.records import now
from protocol.crypto import certificates
from protocol.errors import RescindError
from protocol.transport.broker import Node

GRPC, INT8, SUPERLINK = "Flower gRPC", "Flower gRPC, int8", "Flower SuperLink"
_MOST_SUPERLINK_ROUNDS = 3  # each takes seconds
_TLS = ("ca.pem", "server.pem", "server.key")
_PROJECT = """\
[project]
name = "wire"
version = "1.0.0"
dependencies = []

[tool.flwr.app]
publisher = "rescind"

[tool.flwr.app.components]
serverapp = "flower_app:server"
clientapp = "flower_app:client"
"""


def rounds(runtime: str, link: Link, values: int) -> Figures:
    count = min(link.rounds, _MOST_SUPERLINK_ROUNDS) if runtime == SUPERLINK else link.rounds
    with _running(
        runtime, link, {"values": values, "rounds": count + 2, "pause": links.PAUSE}
    ) as peer:
        if runtime == SUPERLINK:
            peer.start("flwr", "run", peer.folder / "app", "bench")
        peer.wait(lambda: (peer.folder / "spans.json").exists())
        return links.of_rounds(peer.lines, json.loads((peer.folder / "spans.json").read_text()))


def idle_minute(runtime: str) -> Figures:
    with _running(runtime, links.LOOPBACK, {"values": 1, "rounds": 1, "pause": 3600}) as peer:
        peer.wait(lambda: all(line.bytes for line in peer.lines))
        time.sleep(5)
        start = time.monotonic()
        peer.wait(lambda: time.monotonic() > start + links.IDLE_SECONDS)
        return links.traffic(
            peer.lines, (start, start + links.IDLE_SECONDS), links.IDLE_SECONDS / 60
        )


@dataclass
class _Peer:
    folder: Path
    lines: list[Line]
    programs: Path
    environment: dict[str, str]
    stack: ExitStack
    started: list[Process]

    def start(self, program: str, *arguments: str | Path) -> None:
        self.started.append(
            Process([self.programs / program, *arguments], environment=self.environment)
        )
        self.stack.callback(self.started[-1].stop)

    def wait(self, condition: Callable[[], object]) -> None:
        until(lambda: condition() or any(each.running.poll() for each in self.started), "Flower")
        if not condition():
            log = next(each.log for each in self.started if each.running.poll())
            raise RescindError(f"Flower failed: {b''.join(log[-3:]).decode(errors='replace')}")


@contextmanager
def _running(runtime: str, link: Link, plan: dict[str, float]) -> Iterator[_Peer]:
    programs = Path(os.environ.get("RESCIND_FLOWER", os.devnull), "bin").absolute()
    if not (programs / "flwr").exists():
        raise RescindError("RESCIND_FLOWER does not name a virtual environment that has flwr")
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder, url = Path(name), free_address()
        _write_files(folder, url)
        environment = {
            "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
            "FLWR_HOME": name,
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            "FLWR_LOG_LEVEL": "ERROR",
            "RESCIND_FLOWER_PLAN": json.dumps(
                {**plan, "int8": runtime == INT8, "devices": DEVICES, "folder": name, "tls": _TLS}
            ),
        }
        peer = _Peer(
            folder, [link.line() for _ in range(DEVICES)], programs, environment, stack, []
        )
        far = [_address(stack.enter_context(proxy(url, line))) for line in peer.lines]
        (_start_superlink if runtime == SUPERLINK else _start_grpc)(peer, url, far)
        yield peer


def _start_grpc(peer: _Peer, url: str, far: list[str]) -> None:
    app = peer.folder / "app" / "flower_app.py"
    peer.start("python", app, "server", _address(url))
    peer.wait(lambda: listens(url))
    for address in far:
        peer.start("python", app, "client", address)


def _start_superlink(peer: _Peer, url: str, far: list[str]) -> None:
    authority, certificate, key = (peer.folder / name for name in _TLS)
    peer.start(
        "flower-superlink", *_listening(url), "--disable-runtime-dependency-installation",
        "--ssl-ca-certfile", authority, "--ssl-certfile", certificate, "--ssl-keyfile", key,
    )  # fmt: skip
    peer.wait(lambda: listens(url))
    for address in far:
        own = _listening(free_address())
        peer.start(
            "flower-supernode", "--superlink", address, "--root-certificates", authority, *own
        )


def _write_files(folder: Path, url: str) -> None:
    authority, key = Authority.create("flower", now()), certificates.new_key()
    public, expires = certificates.public_half(key), now() + LIFETIME
    certificate = authority.certify_broker(["127.0.0.1"], public, expires)
    for name, text in zip(_TLS, (authority.certificate, certificate, key), strict=True):
        (folder / name).write_text(text)
    (folder / "config.toml").write_text(
        f'[superlink]\ndefault = "bench"\n\n[superlink.bench]\naddress = "{_address(url)}"\n'
        f"root-certificates = {json.dumps(str(folder / _TLS[0]))}\n"
    )
    (folder / "app").mkdir()
    (folder / "app" / "pyproject.toml").write_text(_PROJECT)
    shutil.copy(Path(__file__).with_name("flower_app.py"), folder / "app")


def _address(url: str) -> str:
    return url.partition("://")[2]


def _listening(url: str) -> list[str]:
    return ["--host", "127.0.0.1", "--port", str(Node.parse(url).port)]
