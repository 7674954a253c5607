"""A fleet at a URL. It takes the same commands as the executor of a folder."""

import math
import secrets
import ssl
import time
from http import HTTPStatus
from typing import Any, TypeVar, cast
from urllib.request import getproxies, proxy_bypass

import httpx
import msgspec
from msgspec.structs import fields as fields_of

from coordinator.operations.command import KEY_HEADER, LARGEST_PAGE, PREFIX, Command
from coordinator.operations.executor import Runner
from coordinator.operations.refusals import Problem
from coordinator.operations.uploads import Upload
from protocol.errors import InvalidInput, Unavailable
from protocol.transport.broker import is_loopback

T = TypeVar("T")

_POLL_SECONDS = 0.25
_PAUSES = (1, 2, 4)  # before each further try


class Client(Runner):
    largest_page = LARGEST_PAGE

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

    def run(self, command: Command[T]) -> T:
        answer = self._send(command)
        try:
            if not answer.is_success:
                raise msgspec.json.decode(answer.content, type=Problem).as_error()
            if command.spec.download:
                return cast(T, answer.content)
            return cast(T, msgspec.json.decode(answer.content, type=command.returns()))
        except msgspec.DecodeError as error:
            raise Unavailable(
                f"{answer.url} gave {answer.status_code} {answer.reason_phrase}, and no answer "
                "that this release can read; check --url, and any proxy on the way"
            ) from error

    def await_service(self) -> None:
        time.sleep(_POLL_SECONDS)

    def _send(self, command: Command[Any]) -> httpx.Response:
        """The key makes it safe to try again when an answer was lost."""
        method, route = command.spec.route.split()
        fields = {f.encode_name: _portable(getattr(command, f.name)) for f in fields_of(command)}
        path = PREFIX + route.format_map(fields)
        if method == "GET":
            query = {name: value for name, value in fields.items() if f"{{{name}}}" not in route}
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


def _portable(argument: Any) -> Any:
    if isinstance(argument, list):
        return list(map(_portable, argument))
    return argument.portable() if isinstance(argument, Upload) else argument


def _json(fields: dict[str, Any]) -> bytes:
    if any(isinstance(value, float) and not math.isfinite(value) for value in fields.values()):
        raise InvalidInput("give a finite number")  # JSON would make it null
    try:
        return msgspec.json.encode(fields)
    except UnicodeError as error:
        raise InvalidInput("names and labels must be UTF-8") from error
