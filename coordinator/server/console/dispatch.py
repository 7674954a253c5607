"""The way to every page: signing in, roles, and forms that no other site can send."""

import hmac
import logging
import re
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from coordinator.operations.refusals import Refused, headers_of, require_fleet, status_of
from coordinator.operations.uploads import Upload
from coordinator.server.auth import KEPT_MINUTES, LIFETIME_SECONDS, Session, Sessions
from coordinator.server.console.context import (
    MOST_FLOW_BYTES,
    Page,
    RequestContext,
    render,
    stylesheet,
)
from coordinator.server.console.overview import OverviewCache
from coordinator.server.console.pages import fleet, investigate, models, orders, requests, sites
from coordinator.server.limits import WorkerPool, bounded
from coordinator.server.state import AppState
from coordinator.store.tokens import Token, digest
from protocol.errors import RescindError

_MOST_FORM_BYTES = 2**16
_LOCAL_PATH = re.compile(r"(/[a-z0-9_-]+)+")
_FORGED = "this form came from another site or an earlier session; reload the page and try again"

_PARTS = fleet, sites, orders, models, investigate, requests
PAGES = [page for part in _PARTS for page in part.PAGES]

log = logging.getLogger("rescind.http")


class Console:
    def __init__(self, state: AppState) -> None:
        self._state, self._sessions, self._cache = state, Sessions(), OverviewCache(state.look)
        self._pages = WorkerPool(2)
        self._cookie = f"rescind-{state.fleet}"  # a cookie knows no ports, so fleets could clash

    async def serve(self, page: Page, request: Request) -> Response:
        is_post = request.method == "POST"
        if (signed_in := self._signed_in(request)) is None:
            back = "" if is_post or request.url.path == "/" else request.url.path
            return _redirect(f"/sign-in?{urlencode({'next': back})}" if back else "/sign-in")
        session, token = signed_in
        self._state.authenticator.admit(token, "operator" if is_post else "viewer")
        if token.groups:
            require_fleet(token.name, is_for_groups=page.for_groups)
        given: dict[str, Any] = {"is_refresh": "x-refresh" in request.headers}
        pool = self._state.looks if page.is_slow else self._pages
        if is_post:
            most = _MOST_FORM_BYTES
            if page.takes_flows:
                most += 3 * MOST_FLOW_BYTES  # the last step's, and new ones
            given["form"], given["files"] = await _form(request, most, session)
            pool = self._state.studies if page.is_slow else self._state.changes
        context = partial(
            RequestContext, token=token, session=session, state=self._state, cache=self._cache,
            path=request.url.path, named=request.path_params, query=request.query_params, **given,
        )  # fmt: skip
        answer = await pool.run(partial(self._answer, page, context, token))
        if is_post and isinstance(answer, HTMLResponse):  # or a reload would send the form again
            return _redirect(f"/answers/{session.keep(answer.status_code, bytes(answer.body))}")
        return answer

    async def kept(self, request: Request) -> Response:
        if (signed_in := self._signed_in(request)) is None:
            return _redirect("/sign-in")
        if page := signed_in[0].pages.get(request.path_params["name"]):
            return HTMLResponse(page.body, page.status)
        raise Refused(HTTPStatus.GONE, f"a form's answer is kept for {KEPT_MINUTES} minutes only")

    async def sign_in(self, request: Request) -> Response:
        back = request.query_params.get("next", "")
        back = back if _LOCAL_PATH.fullmatch(back) else "/"
        if request.method != "POST":
            return render("sign-in.html", HTTPStatus.OK, error=None)
        try:
            form, _ = await _form(request, _MOST_FORM_BYTES, session=None)
            secret, address = form.get("token", "").strip(), self._state.address_of(request)
            token = self._state.authenticator.identify(secret, address)
            self._state.authenticator.admit(token, "viewer")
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
            secure=self._state.behind_proxy or request.url.scheme == "https",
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
        token = session and self._state.authenticator.tokens.find(session.token)
        return (session, token) if session and token else None

    def _answer(self, page: Page, begin: Callable[..., RequestContext], token: Token) -> Response:
        with self._state.look(token.groups) as store:
            context = begin(store)
            try:
                return page.handler(context)
            except RescindError as error:
                context.error = error
                return page.home(context) if page.home else failure(error)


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


def console_routes(state: AppState) -> list[BaseRoute]:
    console = Console(state)
    return [
        Route("/sign-in", console.sign_in, methods=["GET", "POST"]),
        Route("/sign-out", console.sign_out, methods=["POST"]),
        Route("/answers/{name}", console.kept),
        Route("/static/console.css", Response(stylesheet(), media_type="text/css")),
        Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
        *(
            Route(path, partial(console.serve, page), methods=[method])
            for page in PAGES
            for method, path in [page.route.split()]
        ),
    ]
