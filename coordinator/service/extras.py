"""The device install includes this package's code, but not the libraries that it needs."""

from importlib.util import find_spec

from protocol.errors import Unavailable

_COORDINATOR = (
    "torch",
    "onnx",
    "onnxscript",
    "rich",
    "jinja2",
    "amqtt",
    "scipy",
    "sklearn",
    "prometheus_client",
)
_LIBRARIES = {
    "coordinator": _COORDINATOR,
    "bench": (*_COORDINATOR, "matplotlib", "lightgbm", "distributed"),
}


def require_extra(extra: str = "coordinator") -> None:
    if missing := [name for name in _LIBRARIES[extra] if find_spec(name) is None]:
        raise Unavailable(
            f"this install lacks {missing[0]}; "
            f"run `pip install '.[{extra}]'` in Rescind's source folder"
        )
