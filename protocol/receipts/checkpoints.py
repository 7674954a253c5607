"""The head of the log as a signed note, after C2SP's tlog-checkpoint and tlog-cosignature."""

import base64
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from protocol.crypto.dsse import encoded
from protocol.crypto.keys import Identity, key_id, sha256, verify
from protocol.errors import Rejected, VerificationError

_LOG, _WITNESS = b"\x01", b"\x04"  # the types of their signatures
_BASE64 = "(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"
_NOTE = re.compile(rf"(\S+)\n(\d{{1,18}})\n({_BASE64})\n\n((?:— \S+ {_BASE64}\n)+)")


def origin_of(fleet: str, epoch: int) -> str:
    """A restore begins a new epoch, so no log forks under one origin."""
    return f"rescind/{fleet}/{epoch}"


def witness_name(key: bytes) -> str:
    return f"rescind/gateway/{key_id(key)[:16]}"


class Checkpoint(NamedTuple):
    origin: str
    size: int
    root: bytes

    @property
    def text(self) -> bytes:
        return f"{self.origin}\n{self.size}\n{encoded(self.root)}\n".encode()

    def cosign(self, witness: Identity, time: int) -> bytes:
        return time.to_bytes(8, "big") + witness.sign(self._at(time))

    def is_cosigned(self, key: bytes, cosignature: bytes) -> bool:
        with suppress(Rejected):
            verify(key, cosignature[8:], self._at(int.from_bytes(cosignature[:8], "big")))
            return True
        return False

    def note(self, signer: Identity, cosignatures: Iterable[tuple[bytes, bytes]] = ()) -> str:
        """Each cosignature comes with its key."""
        lines = [_line(self.origin, _LOG, signer.public.signing, signer.sign(self.text))]
        lines += (_line(witness_name(key), _WITNESS, key, signed) for key, signed in cosignatures)
        return f"{self.text.decode()}\n{''.join(lines)}"

    def _at(self, time: int) -> bytes:
        return b"cosignature/v1\ntime %d\n%b" % (time, self.text)


class Note:
    def __init__(self, text: str) -> None:
        if not (parts := _NOTE.fullmatch(text)):
            raise VerificationError("its checkpoint is no signed note")
        self.checkpoint = Checkpoint(parts[1], int(parts[2]), base64.b64decode(parts[3]))
        lines = (
            (name, base64.b64decode(signed))
            for _, name, signed in map(str.split, parts[4].splitlines())
        )
        self._signatures = {(name, signed[:4]): signed[4:] for name, signed in lines}

    def verified(self, key: bytes) -> Checkpoint:
        try:
            verify(key, self._by(self.checkpoint.origin, _LOG, key), self.checkpoint.text)
        except Rejected as error:
            raise VerificationError("the checkpoint's signature does not match") from error
        return self.checkpoint

    def witnesses(self, keys: Iterable[bytes]) -> set[bytes]:
        """Those of the keys that have cosigned it."""
        signed = ((key, self._by(witness_name(key), _WITNESS, key)) for key in keys)
        return {key for key, each in signed if each and self.checkpoint.is_cosigned(key, each)}

    def _by(self, name: str, kind: bytes, key: bytes) -> bytes:
        return self._signatures.get((name, _key_id(name, kind, key)), b"")


def _line(name: str, kind: bytes, key: bytes, signature: bytes) -> str:
    return f"— {name} {encoded(_key_id(name, kind, key) + signature)}\n"


def _key_id(name: str, kind: bytes, key: bytes) -> bytes:
    return sha256(f"{name}\n".encode() + kind + key)[:4]
