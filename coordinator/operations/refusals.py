"""Rescind's errors as HTTP statuses, and back."""

from http import HTTPStatus

from msgspec import Struct

from coordinator.store.tokens import Role, may_act_as
from protocol import errors
from protocol.errors import RescindError

_STATUSES = {
    errors.InvalidInput: HTTPStatus.BAD_REQUEST,
    errors.NotFound: HTTPStatus.NOT_FOUND,
    errors.WrongState: HTTPStatus.CONFLICT,
    errors.Unmet: HTTPStatus.CONFLICT,
    errors.Unavailable: HTTPStatus.SERVICE_UNAVAILABLE,
    errors.StorageFault: HTTPStatus.INSUFFICIENT_STORAGE,
    errors.Damaged: HTTPStatus.INTERNAL_SERVER_ERROR,
}


class Refused(RescindError):
    """Before the fleet was asked: for the token, or for a limit."""

    def __init__(self, status: HTTPStatus, message: str, retry_after: int = 0) -> None:
        super().__init__(message)
        self.status = status
        self.headers = {"Retry-After": str(retry_after)} if retry_after else {}
        if status == HTTPStatus.UNAUTHORIZED:
            self.headers["WWW-Authenticate"] = "Bearer"


class Problem(Struct, frozen=True):
    """Why a call failed. The message gives the cause and the next step."""

    error: str
    message: str

    @classmethod
    def of(cls, error: RescindError) -> "Problem":
        return cls((_kind(error) or type(error)).__name__, str(error))

    def as_error(self) -> RescindError:
        kinds = {kind.__name__: kind for kind in _STATUSES}
        return kinds.get(self.error, RescindError)(self.message)


def require_role(name: str, held: str, needed: Role) -> None:
    if not may_act_as(held, needed):
        raise Refused(HTTPStatus.FORBIDDEN, f"{name} is a {held}, and this takes an {needed}")


def require_fleet(name: str, *, is_for_groups: bool = False) -> None:
    """For a token that is confined."""
    if not is_for_groups:
        problem = f"{name} is confined to some groups, and this concerns the whole fleet"
        raise Refused(HTTPStatus.FORBIDDEN, problem)


def status_of(error: RescindError) -> HTTPStatus:
    if isinstance(error, Refused):
        return error.status
    return _STATUSES[_kind(error) or errors.Damaged]


def headers_of(error: RescindError) -> dict[str, str]:
    return error.headers if isinstance(error, Refused) else {}


def _kind(error: RescindError) -> type[RescindError] | None:
    return next((kind for kind in _STATUSES if isinstance(error, kind)), None)
