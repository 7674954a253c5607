"""Commands that let devices and people into a fleet, or shut them out."""

import os
import secrets
from collections.abc import Callable
from functools import partial
from pathlib import Path

from coordinator.fleet import bans, enrolment
from coordinator.fleet.pki import broker_files
from coordinator.operations.command import Command, Context, Names, Spec, Word
from coordinator.operations.settings import group_name, put_in_group
from coordinator.store.folder import Store
from coordinator.store.tokens import Role, Token
from edge_sdk.common.storage.files import write_atomically
from protocol.errors import StorageFault


class Enroll(Command[dict[str, bytes]], frozen=True):
    """Make a ticket for each name: for all of them, or for none."""

    spec = Spec(
        "enroll", "POST /devices/enroll", logs=("names", "replace", "group"), is_secret=True
    )

    names: Names
    replace: bool = False
    broker_user: Word = ""
    broker_password: Word = ""
    group: Word = ""

    def run(self, context: Context) -> dict[str, bytes]:
        store = context.store
        enroll = partial(enrolment.enroll, store, replace=self.replace, entropy=secrets.token_bytes)
        with store.database.transaction():
            tickets = {
                name: enroll(name, user=self.broker_user, password=self.broker_password).to_bytes()
                for name in dict.fromkeys(self.names)
            }
            if self.group:
                put_in_group(store, self.names, self.group)
        broker_files.refresh(store)
        if self.replace:
            bans.record(store)
        return tickets


def write_tickets(
    run: Callable[[Enroll], dict[str, bytes]], enroll: Enroll, into: Path
) -> list[Path]:
    """The files are tried first, since a ticket that cannot be written would be lost."""
    paths = {name: into / f"{name}.ticket" for name in enroll.names}
    if not os.access(into, os.W_OK) or not into.is_dir() or any(map(os.path.isdir, paths.values())):
        raise StorageFault(f"cannot write the tickets to {into}; check the folder")
    for name, ticket in run(enroll).items():
        write_atomically(paths[name], ticket, mode=0o600)
    return list(paths.values())


class Revoke(Command[None], frozen=True):
    """Shut devices out, at once."""

    spec = Spec("revoke", "POST /devices/revoke", logs=("names",), for_groups=True)

    names: Names

    def run(self, context: Context) -> None:
        store = context.store
        with store.database.transaction():
            for member in map(store.member, self.names):
                member.revoked = True
                store.members[member.name] = member
        enforce_bans(store)


def enforce_bans(store: Store) -> None:
    """Tell the broker who is shut out, and record it where a restore will find it."""
    broker_files.refresh(store)
    bans.record(store)


class ShowAcl(Command[str], frozen=True):
    """Who may read and write which topics, in Mosquitto's syntax."""

    spec = Spec("acl", "GET /devices/acl", "viewer")

    def run(self, context: Context) -> str:
        return broker_files.acl(context.store, context.store.broker_settings)


class AddToken(Command[str], frozen=True):
    spec = Spec("add_token", logs=("name", "role", "groups"))

    name: str
    role: Role
    groups: list[str] = []

    def run(self, context: Context) -> str:
        return context.store.tokens.add(self.name, self.role, list(map(group_name, self.groups)))


class ListTokens(Command[list[Token]], frozen=True):
    spec = Spec("tokens")

    def run(self, context: Context) -> list[Token]:
        return context.store.tokens.values()


class RevokeToken(Command[None], frozen=True):
    spec = Spec("revoke_token", logs=("name",))

    name: str

    def run(self, context: Context) -> None:
        context.store.tokens.revoke(self.name)
        bans.record(context.store)
