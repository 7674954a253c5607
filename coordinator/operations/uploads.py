"""The files that commands take: sent by a client and never kept, or else on this machine."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from edge_sdk.common.readers.lines import OnBadRow
from edge_sdk.common.readers.sources import Source
from edge_sdk.common.storage.files import StrPath, legible, read_bounded
from protocol.errors import InvalidInput

MOST_BYTES = 32 * 2**20
_TELLING_SUFFIXES = (".gz", ".npz")


class Upload(Struct, frozen=True, forbid_unknown_fields=True):
    """A file, as `text` or as `base64`. Its `name` must end in .gz or .npz if it is one."""

    name: Annotated[str, Meta(max_length=4096)] = "the upload"
    text: str = ""
    base64: bytes = b""

    def portable(self) -> "Upload":
        """With its content, for sending."""
        return self

    @property
    def content(self) -> bytes:
        return self.base64 or self.text.encode()

    @contextmanager
    def as_file(self) -> Iterator[StrPath]:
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

    def as_source(self) -> AbstractContextManager[Source]:
        return self.as_file()


class Local(Upload, frozen=True):
    """A file that is read where it lies, or a program's rows. No client can send one."""

    rows: Source | None = None
    on_bad_row: OnBadRow | None = None

    @classmethod
    def of(cls, source: Source, on_bad_row: OnBadRow | None = None) -> "Local":
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
        return cls(name, rows=source, on_bad_row=on_bad_row)

    def portable(self) -> Upload:
        return Upload(legible(self.name), base64=read_bounded(self.name, MOST_BYTES))

    @contextmanager
    def as_file(self) -> Iterator[StrPath]:
        yield self.name

    def as_source(self) -> AbstractContextManager[Source]:
        return nullcontext(self.name if self.rows is None else self.rows)
