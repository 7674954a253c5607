"""The device install includes this package's code, but not the libraries that it needs."""

from importlib.util import find_spec

from protocol.errors import RescindError

_LIBRARIES = {
    "coordinator": ("torch", "onnx", "onnxscript", "rich", "amqtt"),
    "bench": ("torch", "onnx", "onnxscript", "rich", "amqtt", "matplotlib", "scipy"),
}


def require_extra(extra: str = "coordinator") -> None:
    if missing := [name for name in _LIBRARIES[extra] if find_spec(name) is None]:
        raise RescindError(
            f"this is the device install, which lacks {missing[0]}; "
            f"run `pip install '.[{extra}]'` in Rescind's source folder"
        )
