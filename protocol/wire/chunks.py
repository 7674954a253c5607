"""Split large messages into content-addressed chunks, and put them together again."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from protocol.crypto.keys import sha256
from protocol.errors import Rejected
from protocol.wire.messages import Chunk, Want

CHUNK_SIZE = 95_000
TRANSFERS_PER_PEER = 4
_FIRST_WAIT = 2.0
_SLOWEST_CHUNK = 30.0  # seconds, at 25 kbit/s
_MOST_WANTS = 8
_KEEP_SENT = 600.0
_MOST_KEPT = 2**28  # bytes


def _count(size: int) -> int:
    return -(-size // CHUNK_SIZE)


def _chunk(blob: bytes, digest: bytes, index: int) -> Chunk:
    return Chunk(digest, len(blob), index, blob[index * CHUNK_SIZE : (index + 1) * CHUNK_SIZE])


class Outbox:
    """Keeps each peer's latest blobs, so that it can ask again for what it lacks."""

    def __init__(self) -> None:
        self._sent: dict[str, dict[bytes, float]] = {}
        self._blobs: OrderedDict[bytes, bytes] = OrderedDict()  # one copy, for all who were sent it
        self._size = 0

    def split(self, peer: str, blob: bytes, now: float) -> Iterator[Chunk]:
        """One at a time, so that no second copy of a large blob is held."""
        digest, sent = sha256(blob), self._sent.setdefault(peer, {})
        repeated = sent.pop(digest, None) is not None
        sent[digest] = now
        self._keep(digest, blob)
        if len(sent) > TRANSFERS_PER_PEER:
            del sent[next(iter(sent))]
        # The first copy may still be on its way. The last chunk is enough to make the peer ask.
        indices = range(_count(len(blob)))
        return (_chunk(blob, digest, index) for index in (indices[-1:] if repeated else indices))

    def resend(self, peer: str, want: Want) -> list[Chunk]:
        blob = self._blobs.get(want.digest)
        if blob is None or want.digest not in self._sent.get(peer, {}):
            raise Rejected("stale", "no such transfer")
        indices = sorted(index for index in set(want.indices) if index < _count(len(blob)))
        return [_chunk(blob, want.digest, index) for index in indices]

    def expire(self, now: float) -> None:
        for peer, sent in list(self._sent.items()):
            if all(now - at > _KEEP_SENT for at in sent.values()):
                del self._sent[peer]
        for digest in self._blobs.keys() - {d for sent in self._sent.values() for d in sent}:
            self._size -= len(self._blobs.pop(digest))

    def _keep(self, digest: bytes, blob: bytes) -> None:
        self._size += len(blob) - len(self._blobs.pop(digest, b""))
        self._blobs[digest] = blob
        most = TRANSFERS_PER_PEER * len(self._sent)
        while len(self._blobs) > 1 and (len(self._blobs) > most or self._size > _MOST_KEPT):
            self._size -= len(self._blobs.popitem(last=False)[1])


@dataclass
class _Transfer:
    size: int
    pieces: dict[int, bytes] = field(default_factory=dict)
    due: float = 0.0
    wants: int = 0


class Inbox:
    def __init__(self, max_size: int) -> None:
        self.max_size = max_size
        self._open: dict[str, dict[bytes, _Transfer]] = {}

    def add(self, peer: str, chunk: Chunk, now: float) -> bytes | None:
        """The whole blob, once this chunk completes it."""
        if chunk.size > self.max_size:
            raise Rejected("oversized")
        expected = min(CHUNK_SIZE, chunk.size - chunk.index * CHUNK_SIZE)
        if expected <= 0 or len(chunk.data) != expected:
            raise Rejected("malformed", "a chunk does not fit its blob")
        transfers = self._open.setdefault(peer, {})
        transfer = transfers.setdefault(chunk.digest, _Transfer(chunk.size))
        if transfer.size != chunk.size:
            raise Rejected("malformed", "chunks disagree on their blob's size")
        if len(transfers) > TRANSFERS_PER_PEER:
            del transfers[next(iter(transfers))]
        transfer.pieces[chunk.index] = chunk.data
        # Until the last piece is here, the missing ones may merely be on their way.
        has_end = _count(transfer.size) - 1 in transfer.pieces
        transfer.due, transfer.wants = now + (_FIRST_WAIT if has_end else _SLOWEST_CHUNK), 0
        if len(transfer.pieces) < _count(transfer.size):
            return None
        del transfers[chunk.digest]
        blob = b"".join(piece for _, piece in sorted(transfer.pieces.items()))
        if sha256(blob) != chunk.digest:
            raise Rejected("malformed", "a blob does not match its digest")
        return blob

    def overdue(self, now: float) -> Iterator[tuple[str, Want]]:
        """Requests for the gaps in stalled transfers, ever more rarely, until they are given up."""
        for peer, transfers in list(self._open.items()):
            for digest, transfer in list(transfers.items()):
                if now < transfer.due:
                    continue
                if transfer.wants == _MOST_WANTS:
                    del transfers[digest]
                    continue
                transfer.wants += 1
                transfer.due = now + _FIRST_WAIT * 1.5**transfer.wants
                gaps = [i for i in range(_count(transfer.size)) if i not in transfer.pieces]
                yield peer, Want(digest, gaps[:256])
            if not transfers:
                del self._open[peer]
