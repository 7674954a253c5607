"""Files of flows that a client sends. None is kept, even by a crash."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from edge_sdk.common.storage.files import StrPath, legible, read_bounded
from protocol.errors import InvalidInput

MOST_BYTES = 32 * 2**20
_TELLING_SUFFIXES = (".gz", ".npz")


class Upload(Struct, frozen=True, forbid_unknown_fields=True):
    """A file, as `text` or as `base64`. Its `name` must end in .gz or .npz if it is one."""

    name: Annotated[str, Meta(max_length=4096)] = "the upload"
    text: str = ""
    base64: bytes = b""

    @classmethod
    def of(cls, path: StrPath) -> "Upload":
        return cls(legible(str(path)), base64=read_bounded(path, MOST_BYTES))

    @property
    def content(self) -> bytes:
        return self.base64 or self.text.encode()

    @contextmanager
    def as_file(self) -> Iterator[Path]:
        """The readers take a path, so this one leads to a file that has no name on the disk."""
        if (self.text and self.base64) or len(self.content) > MOST_BYTES:
            raise InvalidInput(f"give either text or base64, of up to {MOST_BYTES >> 20} MiB")
        suffix = "".join(s for s in _TELLING_SUFFIXES if self.name.lower().endswith(s))
        with tempfile.TemporaryFile() as file, tempfile.TemporaryDirectory() as folder:
            file.write(self.content)
            file.seek(0)
            (path := Path(folder, f"upload{suffix}")).symlink_to(f"/dev/fd/{file.fileno()}")
            try:
                yield path
            except InvalidInput as error:
                raise InvalidInput(str(error).replace(str(path), self.name)) from error
