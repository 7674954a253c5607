"""Tokens are made and ended only at the server's shell, and the change log notes each."""

from pathlib import Path

from coordinator.access import bans
from coordinator.access.changes import Author, ChangeLog
from coordinator.access.tokens import Role, Tokens
from coordinator.store.folder import Store


def new_token(folder: Path, name: str, role: Role) -> str:
    database, details = Store(folder).database, {"name": name, "role": role}
    with ChangeLog(database).entry(Author.at_the_shell(), "add_token", details):
        return Tokens(database).add(name, role)


def end_token(folder: Path, name: str) -> None:
    store = Store(folder)
    with ChangeLog(store.database).entry(Author.at_the_shell(), "revoke_token", {"name": name}):
        Tokens(store.database).revoke(name)
    bans.record(store)
