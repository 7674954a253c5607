"""What a page is given, the few ways in which it can answer, and long lists a page at a time."""

import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache, cached_property, reduce
from http import HTTPStatus
from typing import Any, Generic, TypeVar
from urllib.parse import urlencode

import jinja2
import msgspec
from markupsafe import Markup
from starlette.responses import HTMLResponse, RedirectResponse, Response

from coordinator.operations.command import Command
from coordinator.operations.refusals import status_of
from coordinator.operations.uploads import Upload
from coordinator.server.auth import KEPT_MINUTES, Session
from coordinator.server.console.overview import Overview, OverviewCache
from coordinator.server.rest import download
from coordinator.server.state import AppState
from coordinator.status import html, site_reports
from coordinator.store.changes import Author
from coordinator.store.folder import Store
from coordinator.store.records import now
from coordinator.store.tokens import Token, may_act_as
from coordinator.wording import age
from edge_sdk.common.storage.files import legible
from protocol.errors import InvalidInput, RescindError
from protocol.settings import in_words

PAGE_SIZE = 20
T = TypeVar("T")

MOST_FLOW_BYTES = 4 * 2**20
_ASKED_ANEW = ("proof", "once", "confirm", "user", "password")
# What the messages that a form can meet say for the shell, and what they mean here.
SHELLS_WORDS = {
    "use --replace": "make it a new ticket on its page",
    "--keep-out needs --address,": "refusing future flows needs addresses,",
    "leave --rounds out": "leave the rounds empty",
    "; leave --method out": "",
    "but --method retrain makes this removal exact": "but its page can make it exact",
    "ask for an exact removal with --method retrain": "make it exact on that request's page",
    "; `pause`, then `train --from-scratch --hold`": "; pause it, and train from scratch",
    "; `rescind train --hold` makes one": "",
    "; `rescind train --from-scratch` moves": "; training from scratch moves",
    ", or see `rescind classes add`": "",
    "`rescind devices`": "Sites",
    "`rescind orders`": "Orders",
    "`rescind requests`": "Requests",
    "`rescind status`": "the first page",
}


@dataclass(frozen=True)
class Pager(Generic[T]):
    items: Sequence[T]
    skipped: int
    total: int
    earlier: str  # the query that leads there, if there is such a page
    later: str

    @classmethod
    def fetching(
        cls,
        fetch: Callable[[int, int], Sequence[T]],
        total: int,
        query: Mapping[str, str],
        name: str = "page",
        size: int = PAGE_SIZE,
    ) -> "Pager[T]":
        """`fetch` takes how many to skip, and how many to give. Past the end is the last page."""
        asked, last = query.get(name, "")[:9], max(1, math.ceil(total / size))
        page = min(max(int(asked) if asked.isdecimal() else 1, 1), last)
        earlier, later = (
            f"?{urlencode({**query, name: other})}" if 1 <= other <= last else ""
            for other in (page - 1, page + 1)
        )
        skipped = (page - 1) * size
        return cls(fetch(skipped, size), skipped, total, earlier, later)

    @classmethod
    def of(
        cls, items: Sequence[T], query: Mapping[str, str], name: str = "page", size: int = PAGE_SIZE
    ) -> "Pager[T]":
        return cls.fetching(lambda at, count: items[at : at + count], len(items), query, name, size)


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
class RequestContext:
    store: Store  # only to look at
    token: Token
    session: Session
    state: AppState
    cache: OverviewCache
    path: str
    named: Mapping[str, Any]  # by the path
    query: Mapping[str, str]
    form: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, Upload] = field(default_factory=dict)
    is_refresh: bool = False  # by the page's script, and not by a person
    error: RescindError | None = None

    @cached_property
    def overview(self) -> Overview:
        if self.token.groups:
            return Overview.of(self.store, site_reports.evaluation(self.store))
        return self.cache.latest

    @property
    def home(self) -> str:
        """The page whose form was sent. Each posts to that address with one more word."""
        return (self.path.rpartition("/")[0] or "/") if self.form else ""

    def text(self, name: str) -> str:
        return self.form.get(name, "").strip()

    def flag(self, name: str) -> bool:
        return name in self.form

    def words(self, name: str) -> list[str]:
        return self.text(name).replace(",", " ").split()

    def number(self, name: str) -> int | None:
        if not (text := self.text(name)):
            return None
        if not (text.isascii() and text.isdecimal() and len(text) < 16):
            raise InvalidInput(f"give the {name.replace('_', ' ')} as a whole number")
        return int(text)

    def run(self, command: Command[T]) -> T:
        """Exactly as a call of the API would, and within the same limits."""
        try:
            msgspec.json.decode(msgspec.json.encode(command), type=type(command))
        except msgspec.ValidationError as error:
            raise InvalidInput("a field has too long a text, or too many entries") from error
        # A form that is sent twice makes one change, unless it was edited in between.
        key = self.text("once") and f"{self.text('once')} {command}"
        author = Author(self.token.name, self.token.role, "console", self.token.groups)
        result = self.state.execute(command, author, self.session.secret, key)
        if command.is_change:
            self.cache.refresh()  # so that the next page shows it
        return result

    def download(self, command: Command[bytes]) -> Response:
        return download(command, self.run(command))

    def has_typed(self, word: str) -> bool:
        return bool(word) and self.text("confirm") == word

    def ask_about_held(self, action: str, back: str) -> Response | None:
        """Before an action that would delete a held model, unless that was agreed to."""
        if not (held := self.store.held) or self.has_typed(word := f"run {held.run}"):
            return None
        effects = [f"This deletes the held model of {word}.", "To keep it, promote it first."]
        return self.ask(
            Question(f"{action}, and lose the held model?", effects, word, action, back)
        )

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
            context=self,
            fleet_id=self.store.config.fleet.id,
            may_change=may_act_as(self.token.role, "operator"),
            is_confined=bool(self.token.groups),
            once=secrets.token_urlsafe(),
            news=news,
            error=self.error,
            **values,
        )

    def go(self, path: str, news: str = "") -> Response:
        self.session.news = news
        return RedirectResponse(path, HTTPStatus.SEE_OTHER)


@dataclass(frozen=True)
class Page:
    """A viewer may GET, and only an operator may POST."""

    route: str
    handler: Callable[[RequestContext], Response]
    home: Callable[[RequestContext], Response] | None = None  # shows an error, beside its form
    is_slow: bool = False  # it waits for the sites, or goes through all of them
    takes_flows: bool = False
    for_groups: bool = False  # a token that is confined to groups may use it


def render(template: str, status: int, **values: object) -> HTMLResponse:
    return HTMLResponse(legible(_environment().get_template(template).render(values)), status)


def stylesheet() -> str:
    return _environment().get_template("console.css").render()


@cache
def _environment() -> jinja2.Environment:
    environment = html.environment()
    packages = ("coordinator.server.console", "coordinator.status")
    environment.loader = jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in packages])
    environment.auto_reload = False
    environment.globals.update(
        most_sites=PAGE_SIZE, kept_minutes=KEPT_MINUTES, age=age, silenced=in_words
    )
    environment.filters.update(ago=_ago, verbatim=Markup.escape, for_the_console=_for_the_console)
    return environment


def _ago(moment: datetime | None) -> str:
    if moment is None:
        return "never"
    return "just now" if (now() - moment).total_seconds() < 120 else f"{age(now() - moment)} ago"


def _for_the_console(error: object) -> str:
    return reduce(lambda text, words: text.replace(*words), SHELLS_WORDS.items(), str(error))
