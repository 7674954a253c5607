"""A command's way to its fleet: the folder, or with --url the server that has it."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from coordinator.access.changes import Author, Change, ChangeLog
from coordinator.api import Coordinator
from coordinator.cli.options import TOKEN_VARIABLE
from coordinator.http.desk import Desk
from coordinator.http.operations import OPERATIONS
from protocol.errors import InvalidInput

if TYPE_CHECKING:
    from coordinator.http.client import Remote


def reach(folder: Path, url: str | None, compute: str = "auto") -> Coordinator:
    return cast(Coordinator, _Logged(Desk(folder, compute=compute)) if url is None else remote(url))


def remote(url: str) -> "Remote":
    from coordinator.http.client import Remote  # httpx would slow every other command's start

    if not (token := os.environ.get(TOKEN_VARIABLE, "").strip()):
        raise InvalidInput(
            f"--url needs a token in {TOKEN_VARIABLE}; `rescind token add` makes one"
        )
    return Remote(url, token)


class _Logged:
    """What is changed at the shell goes into the same log as what is changed over HTTP."""

    def __init__(self, desk: Desk) -> None:
        self._desk = desk

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._call, name)

    def _call(self, name: str, /, *args: object, **kwargs: Any) -> Any:
        method, operation = getattr(self._desk, name), OPERATIONS.get(name)
        if not (operation and operation.is_change(kwargs)):
            return method(*args, **kwargs)
        details = operation.details(operation.arguments_of(*args, **kwargs))
        log = ChangeLog(self._desk.store.database)
        with log.entry(Author.at_the_shell(), name, details) as change:
            if follow := kwargs.get("on_progress"):
                kwargs["on_progress"] = partial(_note_and_follow, change, follow)
            change.note(result := method(*args, **kwargs))
        return result


def _note_and_follow(change: Change, follow: Callable[[object], object], work: object) -> None:
    change.note(work)
    follow(work)
