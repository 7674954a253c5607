"""The device install includes this package's code, but not the libraries that it needs."""

from importlib.util import find_spec

from protocol.errors import Unavailable

_HTTP = ("httpx", "python_multipart", "starlette", "uvicorn")
_SERVER = ("rich", "jinja2", "amqtt", "scipy", "sklearn", "prometheus_client", *_HTTP)
_COORDINATOR = ("torch", "onnx", "onnxscript", *_SERVER)
_LIBRARIES = {
    "server": _SERVER,
    "coordinator": _COORDINATOR,
    "bench": (*_COORDINATOR, "matplotlib", "lightgbm", "pandas", "distributed"),
}


def require_extra(extra: str = "server") -> None:
    if missing := [name for name in _LIBRARIES[extra] if find_spec(name) is None]:
        wider = ", or for networks `pip install '.[coordinator]'`" if extra == "server" else ""
        raise Unavailable(
            f"this install lacks {missing[0]}; "
            f"in Rescind's source folder, run `pip install '.[{extra}]'`{wider}"
        )
