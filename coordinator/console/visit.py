"""What a page is given, and the few ways in which it can answer."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

import msgspec
from starlette.responses import RedirectResponse, Response

from coordinator.access.changes import Author
from coordinator.access.tokens import Token
from coordinator.console.overview import Lookout, Overview
from coordinator.console.rendering import render
from coordinator.console.sessions import Session
from coordinator.http.clerk import Caller, Clerk
from coordinator.http.operations import OPERATIONS
from coordinator.http.refusals import status_of
from coordinator.http.uploads import Upload
from coordinator.store.folder import Store
from protocol.errors import InvalidInput, RescindError

_ASKED_ANEW = ("proof", "once", "confirm", "user", "password")


@dataclass(frozen=True)
class Question:
    """Asked before what cannot be undone."""

    title: str
    effects: list[str]
    word: str  # to be typed
    button: str
    back: str
    is_final: bool = True


@dataclass
class Visit:
    store: Store  # only to look at
    token: Token
    session: Session
    clerk: Clerk
    lookout: Lookout
    path: str
    named: Mapping[str, Any]  # by the path
    query: Mapping[str, str]
    form: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, Upload] = field(default_factory=dict)
    is_refresh: bool = False  # by the page's script, and not by a person
    error: RescindError | None = None

    @property
    def overview(self) -> Overview:
        return self.lookout.latest

    def text(self, name: str) -> str:
        return self.form.get(name, "").strip()

    def flag(self, name: str) -> bool:
        return name in self.form

    def words(self, name: str) -> list[str]:
        return self.text(name).replace(",", " ").split()

    def perform(self, operation_name: str, /, **fields: object) -> Any:
        """Exactly as a call of the API would."""
        operation = OPERATIONS[operation_name]
        try:
            body = msgspec.convert(fields, operation.body, strict=False)
        except msgspec.ValidationError as error:
            raise InvalidInput(f"that is not right: {error}") from error
        caller = Caller(Author(self.token.name, self.token.role, "console"), self.session.secret)
        # A form that is sent twice makes one change, unless it was edited in between.
        key = self.text("once") and f"{self.text('once')} {operation_name} {fields}"
        result = self.clerk.perform(caller, operation, body, key)
        if operation.is_change(fields) or operation_name == "evaluate":
            self.lookout.refresh()  # so that the next page shows it
        return result

    def has_typed(self, word: str) -> bool:
        return bool(word) and self.text("confirm") == word

    def ask(
        self, question: Question, template: str = "question.html", **values: object
    ) -> Response:
        if self.flag("confirm"):
            self.error = InvalidInput(f"nothing was done: to go on, type `{question.word}`")
        carried = {name: value for name, value in self.form.items() if name not in _ASKED_ANEW}
        return self.show(template, question=question, carried=carried, **values)

    def show(self, template: str, **values: object) -> Response:
        news = ""
        if not self.is_refresh:
            news, self.session.news = self.session.news, ""
        return render(
            template,
            status_of(self.error) if self.error else HTTPStatus.OK,
            visit=self,
            fleet_id=self.store.config.fleet.id,
            may_change=self.token.may_act_as("operator"),
            once=secrets.token_urlsafe(),
            news=news,
            error=self.error,
            **values,
        )

    def go(self, path: str, news: str = "") -> Response:
        self.session.news = news
        return RedirectResponse(path, HTTPStatus.SEE_OTHER)
