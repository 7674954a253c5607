"""The way to every page: signing in, roles, and forms that no other site can send."""

import hmac
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import Any
from urllib.parse import urlencode

from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from coordinator.access.tokens import Token, digest
from coordinator.console.overview import Lookout
from coordinator.console.rendering import render
from coordinator.console.sessions import LIFETIME_SECONDS, Session, Sessions
from coordinator.console.visit import Visit
from coordinator.http.limits import Lane, bounded
from coordinator.http.office import Office
from coordinator.http.refusals import Refused, headers_of, status_of
from coordinator.http.uploads import Upload
from protocol.errors import RescindError

Handler = Callable[[Visit], Response]

MOST_FLOW_BYTES = 4 * 2**20
_MOST_FORM_BYTES = 2**16
_LOCAL_PATH = re.compile(r"(/[a-z0-9_-]+)+")
_FORGED = "this form came from another site or an earlier session; reload the page and try again"

log = logging.getLogger("rescind.http")


@dataclass(frozen=True)
class Page:
    route: str
    handler: Handler
    home: Handler | None = None  # shows an error, beside the form as it was filled in
    is_slow: bool = False  # it waits for the sites, or goes through all of them
    takes_flows: bool = False


class Gate:
    def __init__(self, office: Office) -> None:
        self._office, self._sessions, self._lookout = office, Sessions(), Lookout(office.look)
        self._pages = Lane(2)
        self._cookie = f"rescind-{office.fleet}"  # a cookie knows no ports, so fleets could clash

    async def serve(self, page: Page, request: Request) -> Response:
        is_post = request.method == "POST"
        if (signed_in := self._signed_in(request)) is None:
            back = "" if is_post or request.url.path == "/" else request.url.path
            return _redirect("/sign-in" + f"?{urlencode({'next': back})}" * bool(back))
        session, token = signed_in
        self._office.doorkeeper.admit(token, "operator" if is_post else "viewer")
        given: dict[str, Any] = {"is_refresh": "x-refresh" in request.headers}
        lane = self._office.looks if page.is_slow else self._pages
        if is_post:
            most = _MOST_FORM_BYTES + 3 * MOST_FLOW_BYTES * page.takes_flows  # old, and new ones
            given["form"], given["files"] = await _form(request, most, session)
            lane = self._office.studies if page.is_slow else self._office.changes
        visit = partial(
            Visit, token=token, session=session, clerk=self._office.clerk, lookout=self._lookout,
            path=request.url.path, named=request.path_params, query=request.query_params, **given,
        )  # fmt: skip
        return await lane.run(partial(self._answer, page, visit))

    async def sign_in(self, request: Request) -> Response:
        back = request.query_params.get("next", "")
        back = back if _LOCAL_PATH.fullmatch(back) else "/"
        if request.method != "POST":
            return render("sign-in.html", HTTPStatus.OK, error=None)
        try:
            form, _ = await _form(request, _MOST_FORM_BYTES, session=None)
            secret, address = form.get("token", "").strip(), self._office.address_of(request)
            token = self._office.doorkeeper.identify(secret, address)
            self._office.doorkeeper.admit(token, "viewer")
        except Refused as refusal:
            page = render("sign-in.html", refusal.status, error=refusal)
            page.headers.update(refusal.headers)
            return page
        log.info("%s signed in from %s", token.name, address)
        answer = _redirect(back)
        answer.set_cookie(
            self._cookie,
            self._sessions.begin(digest(secret)).secret,
            max_age=LIFETIME_SECONDS,
            secure=self._office.behind_proxy or request.url.scheme == "https",
            httponly=True,
            samesite="lax",
        )
        return answer

    async def sign_out(self, request: Request) -> Response:
        answer = _redirect("/sign-in")
        if signed_in := self._signed_in(request):
            await _form(request, _MOST_FORM_BYTES, signed_in[0])
            self._sessions.end(signed_in[0])
            answer.delete_cookie(self._cookie)
        return answer

    def _signed_in(self, request: Request) -> tuple[Session, Token] | None:
        session = self._sessions.find(request.cookies.get(self._cookie, ""))
        token = session and self._office.doorkeeper.tokens.find(session.token)
        return (session, token) if session and token else None

    def _answer(self, page: Page, begin: Callable[..., Visit]) -> Response:
        with self._office.look() as store:
            visit = begin(store)
            try:
                return page.handler(visit)
            except RescindError as error:
                visit.error = error
                return page.home(visit) if page.home else failure(error)


def failure(error: RescindError) -> Response:
    page = render("refused.html", status_of(error), error=error)
    page.headers.update(headers_of(error))
    return page


async def _form(
    request: Request, most_bytes: int, session: Session | None
) -> tuple[dict[str, str], dict[str, Upload]]:
    if _is_from_elsewhere(request):
        raise Refused(HTTPStatus.FORBIDDEN, _FORGED)
    reading = bounded(request, most_bytes).form(
        max_files=1, max_fields=32, max_part_size=most_bytes
    )
    async with reading as form:
        fields = {name: value for name, value in form.items() if isinstance(value, str)}
        if session and not hmac.compare_digest(
            digest(fields.get("proof", "")), digest(session.form_proof)
        ):
            raise Refused(HTTPStatus.FORBIDDEN, _FORGED)
        return fields, {
            name: Upload(file.filename, base64=await file.read())
            for name, file in form.items()
            if isinstance(file, UploadFile) and file.filename
        }


def _is_from_elsewhere(request: Request) -> bool:
    """By the browser's word. This alone guards the sign-in form, which has no session yet."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")


def _redirect(path: str) -> Response:
    return RedirectResponse(path, HTTPStatus.SEE_OTHER)
