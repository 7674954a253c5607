"""The fleet's `broker/` folder: certificates, the ACL and a ready Mosquitto configuration."""

import os
import pwd
import re
import shlex
import signal
import time
from contextlib import suppress
from pathlib import Path

from coordinator.fleet.pki import credentials
from coordinator.store.folder import Store
from coordinator.store.records import BrokerSettings
from edge_sdk.common.storage.files import write_atomically
from protocol.errors import InvalidInput
from protocol.transport.broker import Node, nodes_of
from protocol.transport.link import MAX_PACKET
from protocol.wire.topics import COORDINATOR

FOLDER = "broker"
CONFIGURATION = "mosquitto.conf"
_PID_FILE = "mosquitto.pid"
_START_SECONDS = 10.0

_LISTENER = """\
listener {address}
cafile {folder}/ca.pem
certfile {folder}/broker.pem
keyfile {folder}/broker.key
crlfile {folder}/crl.pem
require_certificate true
use_identity_as_username true
# Otherwise one device could evict another by taking its client id.
use_username_as_clientid true
"""
_MOSQUITTO = """\
# Written by Rescind, and rewritten when the fleet's folder moves. Put your own settings in conf.d/.
{listeners}\
allow_anonymous false
acl_file {folder}/acl
retain_available false
set_tcp_nodelay true
max_packet_size {packet_size}
max_queued_messages 20000
max_queued_bytes 268435456
# Started as root, Mosquitto would become a user who cannot read the key.
user {user}
pid_file {folder}/{pid_file}
include_dir {folder}/conf.d
"""
APPARMOR_FILE = "apparmor"
APPARMOR_PROFILES = Path("/etc/apparmor.d")


def own_node(settings: BrokerSettings) -> Node | None:
    """The Mosquitto that runs beside the coordinator, if that is the broker."""
    nodes = nodes_of(settings.url)
    return nodes[0] if settings.credentials.broker_key and len(nodes) == 1 else None


def coordinators_broker(settings: BrokerSettings) -> str:
    """Its own broker is on this machine, whatever name the devices know it by."""
    node = own_node(settings)
    return settings.url if node is None or node.loopback else f"mqtts://127.0.0.1:{node.port}"


def acl(store: Store, settings: BrokerSettings) -> str:
    """In Mosquitto's syntax. A member reads its own `up` topic only so that `doctor` can try it."""
    topics, user = store.config.fleet.topics, settings.credentials.access.username
    members = store.members.values()

    def rules(kind: str, name: str) -> list[str]:
        up, down = topics.route(name, COORDINATOR), topics.route(COORDINATOR, name)
        return [f"{kind} readwrite {up}", f"{kind} read {down}"]

    lines = [
        f"user {user or COORDINATOR}",
        f"topic read {topics.inbox(COORDINATOR)}",
        f"topic write {topics.inbox('+')}",
        f"topic write {topics.route(COORDINATOR, COORDINATOR)}",
    ]
    if user:
        for member in (member for member in members if not member.revoked):
            login = member.pending.user if member.pending else member.broker_user
            lines += ["", f"user {login}", *rules("topic", member.name)]
    else:
        lines += ["", *rules("pattern", "%u")]
        # The revocation list stops new connections only.
        for member in (member for member in members if member.revoked):
            lines += ["", f"user {member.name}", "topic deny #"]
    return "\n".join(lines) + "\n"


def refresh(store: Store, home: Path | None = None) -> None:
    """Renew what is due, and have a running Mosquitto reread it. `home` is a new folder's name."""
    folder = store.folder / FOLDER
    with store.database.transaction():  # one writer at a time
        files = _contents(store, (home or store.folder).resolve() / FOLDER)
        stale = [name for name, text in files.items() if not _holds(folder / name, text)]
        for name in stale:
            (folder / "conf.d").mkdir(parents=True, exist_ok=True)
            write_atomically(folder / name, files[name].encode(), mode=0o600)
    if stale:
        reload_mosquitto(store)


def reload_mosquitto(store: Store) -> None:
    folder = (store.folder / FOLDER).resolve()
    with suppress(OSError, ValueError):
        pid = int((folder / _PID_FILE).read_text())
        # A crash leaves the file behind, and its number may have passed to another program.
        if Path(f"/proc/{pid}/comm").read_text() == "mosquitto\n" and _await_start(pid):
            os.kill(pid, signal.SIGHUP)


def _await_start(pid: int) -> bool:
    """Mosquitto writes its number and listens before it catches SIGHUP, which would kill it."""
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        status = dict(line.split(":", 1) for line in lines)
        if status["State"].split()[0] == "Z":
            return False
        if int(status["SigCgt"], 16) >> (signal.SIGHUP - 1) & 1:
            return True
        time.sleep(0.02)
    return False


def _holds(path: Path, text: str) -> bool:
    return path.exists() and path.read_bytes() == text.encode()


def _contents(store: Store, folder: Path) -> dict[str, str]:
    """During a move they are for the fleet's own broker, whichever of the two that is."""
    credentials.renew(store)
    all_settings = store.brokers
    settings = min(
        all_settings, key=lambda v: (not v.credentials.broker_key, not v.credentials.authority)
    )
    if (held := settings.credentials).authority is None:
        return {}
    files = {"ca.pem": held.authority.certificate, "crl.pem": held.crl, "acl": acl(store, settings)}
    if held.broker_key:
        files |= {"broker.pem": held.broker_certificate, "broker.key": held.broker_key}
    if nodes := list(filter(None, map(own_node, all_settings))):
        if not str(folder).isprintable():
            raise InvalidInput(f"Mosquitto cannot read the path {str(folder)!r}; choose another")
        hosts = {node.port: node.host for node in nodes} | {
            n.port: "" for n in nodes if not n.loopback
        }
        files[CONFIGURATION] = _MOSQUITTO.format(
            listeners="".join(
                _LISTENER.format(address=f"{port} {host}".strip(), folder=folder)
                for port, host in hosts.items()
            ),
            folder=folder,
            packet_size=MAX_PACKET + 1024,
            user=_owner(store.folder),
            pid_file=_PID_FILE,
        )
        files[APPARMOR_FILE] = apparmor_rules(folder, _PID_FILE)
    return files


def _owner(folder: Path) -> str:
    with suppress(KeyError):
        return pwd.getpwuid(folder.stat().st_uid).pw_name
    return "mosquitto"


def apparmor_rules(folder: Path, pid_file: str) -> str:
    """Ubuntu's profile confines Mosquitto to its packaged paths, so ours must be added."""
    path = re.sub(r'[\\"*?\[\]{}^@,]', lambda special: f"\\x{ord(special[0]):02x}", str(folder))
    return f'"{path}/**" r,\n"{path}/{pid_file}" rw,\n'


def apparmor_remedy(folder: Path) -> str | None:
    """The command that lets Mosquitto into `folder`, if a profile here keeps it out."""
    profile, local = APPARMOR_PROFILES / "mosquitto", APPARMOR_PROFILES / "local/mosquitto"
    if not profile.exists() or (APPARMOR_PROFILES / "disable/mosquitto").exists():
        return None
    with suppress(OSError):
        if (folder / APPARMOR_FILE).read_bytes() in local.read_bytes():
            return None
    ours = shlex.quote(str(folder / APPARMOR_FILE))
    return f"sudo cat {ours} | sudo tee -a {local} && sudo apparmor_parser -r {profile}"
