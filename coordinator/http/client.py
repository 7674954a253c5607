"""A fleet at a URL, with the methods of `Coordinator` that the table of operations offers."""

import io
import math
import secrets
import ssl
import time
import zipfile
from collections.abc import Callable, Sequence
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.request import getproxies, proxy_bypass

import httpx
import msgspec

from coordinator.fleet.pki.broker_choice import SYSTEM
from coordinator.http.bodies import LARGEST_PAGE
from coordinator.http.loopback import is_loopback
from coordinator.http.openapi import KEY_HEADER
from coordinator.http.operations import OPERATIONS, File, Operation
from coordinator.http.refusals import Problem
from coordinator.http.uploads import Upload
from coordinator.reports import RequestReport, RunReport, unless_unmet
from edge_sdk.common.readers.admission import Added
from edge_sdk.common.storage.files import StrPath, new_folder, write_atomically
from protocol.errors import InvalidInput, RescindError, Unavailable, Unmet

_POLL_SECONDS = 0.25
_PAUSES = (1, 2, 4)  # before each further try
_UNDER_WAY = ("queued", "running", "received", "scheduled", "unlearning", "auditing", "escalated")


class Remote:
    def __init__(self, url: str, token: str) -> None:
        base = _checked(url)
        if not (token.isascii() and token.isprintable()):
            raise InvalidInput("that is not a token; copy it from `rescind token add` again")
        self._http = httpx.Client(
            base_url=base,
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(),  # the system's authorities, or SSL_CERT_FILE
            trust_env=False,  # httpx raises on settings that other programs take
            proxy=_proxy_for(base),
            timeout=httpx.Timeout(60, connect=10),
        )

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in OPERATIONS:
            raise AttributeError(name)
        return partial(self._as_coordinator, OPERATIONS[name])

    def enroll(self, *names: str, into: StrPath = ".", **options: object) -> list[Path]:
        tickets = self.call("enroll", names=names, **options)
        paths = {name: Path(into) / f"{name}.ticket" for name in names}
        for name, path in paths.items():
            write_atomically(path, tickets[name], mode=0o600)
        return list(paths.values())

    def add_rows(
        self,
        source: StrPath,
        *,
        alerts: Sequence[StrPath] = (),
        on_bad_row: Callable[[RescindError], None] | None = None,
        **options: object,
    ) -> Added:
        files = {"source": Upload.of(source), "alerts": list(map(Upload.of, alerts))}
        answer = self.call("add_rows", skip_bad_rows=bool(on_bad_row), **files, **options)
        for problem in answer.bad_rows:
            if on_bad_row:
                on_bad_row(InvalidInput(f"{source}, {problem}"))
        return answer.added  # type: ignore[no-any-return]

    def move_broker(
        self, broker: str, *, broker_ca: StrPath | None = None, **options: object
    ) -> Any:
        authority = broker_ca if broker_ca is None or broker_ca == SYSTEM else Upload.of(broker_ca)
        return self.call("move_broker", broker=broker, broker_ca=authority, **options)

    def report(self, file: StrPath) -> None:
        write_atomically(Path(file), self.call("report"))

    def export(self, request: int, folder: StrPath, *, with_model: bool = False) -> None:
        packed = io.BytesIO(self.call("export", request=request, with_model=with_model))
        with new_folder(Path(folder)) as staging, zipfile.ZipFile(packed) as archive:
            for name in archive.namelist():
                write_atomically(staging / Path(name).name, archive.read(name))

    def call(self, operation_name: str, /, **fields: object) -> Any:
        operation = OPERATIONS[operation_name]
        answer = self._send(operation, fields)
        try:
            if not answer.is_success:
                raise msgspec.json.decode(answer.content, type=Problem).as_error()
            if isinstance(operation.returns, File):
                return answer.content
            return msgspec.json.decode(answer.content, type=operation.returns)
        except msgspec.DecodeError as error:
            raise Unavailable(
                f"{answer.url} gave {answer.status_code} {answer.reason_phrase}, and no answer "
                "that this release can read; check --url, and any proxy on the way"
            ) from error

    def _as_coordinator(self, operation: Operation, /, *args: object, **kwargs: object) -> Any:
        if operation.is_paged:
            return self._all_pages(operation)
        fields = operation.arguments_of(*args, **kwargs)
        wait, on_progress = fields.pop("wait", True), fields.pop("on_progress", None)
        fields |= {n: Upload.of(fields[n]) for n in operation.body.uploads() if fields.get(n)}
        result = self.call(operation.name, **fields)
        if not operation.queues_work or fields.get("dry_run"):
            return result
        kind, filed = "run" if isinstance(result, RunReport) else "request", result
        while wait and result.state in _UNDER_WAY:
            if on_progress:
                on_progress(result)
            time.sleep(_POLL_SECONDS)
            result = self.call(kind, **{kind: result.number})
        if isinstance(filed, RequestReport):
            result = msgspec.structs.replace(result, warnings=filed.warnings)
        return _unless_unmet(result, hold=bool(fields.get("hold"))) if wait else result

    def _all_pages(self, operation: Operation) -> list[Any]:
        items: list[Any] = []
        while True:
            page = self.call(operation.name, offset=len(items), limit=LARGEST_PAGE)
            items += page.items
            if not page.items or len(items) >= page.total:
                return items

    def _send(self, operation: Operation, fields: dict[str, Any]) -> httpx.Response:
        """The key makes it safe to try again when an answer was lost."""
        path = operation.path.format_map(fields)
        if operation.method == "GET":
            query = {k: v for k, v in fields.items() if f"{{{k}}}" not in operation.path}
            request = self._http.build_request("GET", path, params=query)
        else:
            headers = {KEY_HEADER: secrets.token_hex(16), "Content-Type": "application/json"}
            patient = httpx.Timeout(60, connect=10, read=None)  # a trial waits for a run to end
            request = self._http.build_request(
                "POST", path, content=_json(fields), headers=headers, timeout=patient
            )
        for pause in (*_PAUSES, 0):
            try:
                answer = self._http.send(request)
                is_busy = answer.headers.get("retry-after") == "1"
                if not pause or not (is_busy or answer.status_code == HTTPStatus.BAD_GATEWAY):
                    break
            except httpx.TransportError as error:
                if not pause or isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
                    raise Unavailable(
                        f"cannot reach {self._http.base_url}: {error or 'it gave no answer'}; "
                        "any work that it has accepted stays queued"
                    ) from error
            time.sleep(pause)
        return answer


def _checked(url: str) -> httpx.URL:
    try:
        base = httpx.URL(url)
    except (httpx.InvalidURL, UnicodeError):
        base = httpx.URL()
    if base.scheme not in ("http", "https") or not base.host or base.userinfo or base.query:
        raise InvalidInput("write the address as https://HOST:PORT, with no login in it")
    if base.scheme == "http" and not is_loopback(base.host):
        raise InvalidInput("without TLS anyone on the way could read the token; use https://")
    return base


def _proxy_for(base: httpx.URL) -> str | None:
    """None may see a token without TLS. One for SOCKS is passed over."""
    if is_loopback(base.host) or proxy_bypass(base.netloc.decode()):
        return None
    named = filter(None, map(getproxies().get, ("https", "all")))
    proxies = (each if "://" in each else f"http://{each}" for each in named)
    return next((each for each in proxies if each.startswith(("http://", "https://"))), None)


def _json(fields: dict[str, Any]) -> bytes:
    if any(isinstance(value, float) and not math.isfinite(value) for value in fields.values()):
        raise InvalidInput("give a finite number")  # JSON would make it null
    try:
        return msgspec.json.encode(fields)
    except UnicodeError as error:
        raise InvalidInput("names and labels must be UTF-8") from error


def _unless_unmet(ended: RunReport | RequestReport, *, hold: bool) -> RunReport | RequestReport:
    if isinstance(ended, RequestReport):
        return unless_unmet(ended)
    if ended.state == "held" and not hold:
        raise Unmet(
            f"training run {ended.number} is held, and the model stays. {ended.note} See `rescind "
            "evaluate`, then `rescind promote` or `rescind discard`"
        )
    if ended.state in ("rejected", "failed", "discarded"):
        raise Unmet(f"training run {ended.number} {ended.state}, and the model stays: {ended.note}")
    return ended
