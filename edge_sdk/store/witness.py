"""Check each release against the log and against what this device gave, and cosign it.

A failed check raises an alarm and withholds the cosignature. The device still takes a model that
the log names, since taking it is also how it wipes the one before.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec import Struct

from edge_sdk.common.storage.database import Records
from edge_sdk.store.folder import DeviceStore
from protocol.crypto.keys import verify
from protocol.crypto.merkle import is_consistent, root_of, verify_inclusion
from protocol.errors import Rejected, VerificationError
from protocol.model.manifest import Model, Version
from protocol.receipts.checkpoints import Checkpoint, origin_of
from protocol.receipts.inputs import Listing
from protocol.receipts.log import ModelReleased, leaf
from protocol.receipts.statement import Removal
from protocol.receipts.withdrawal import withdrawal_id
from protocol.wire.messages import ReleaseProof, Witnessed

_KEY = "witness"
_MOST_ALARMS = 8
_EVERY_SERIAL = 2**62

log = logging.getLogger("rescind.witness")


class Memory(Struct):
    release: ModelReleased | None = None  # the latest that it was shown
    listing: Listing | None = None  # in that release
    epoch: int = 0  # of the latest checkpoint that it believes
    size: int = 0
    root: bytes = b""
    cosignature: bytes = b""
    alarm: str = ""  # about that release
    alarms: list[str] = []  # the latest of any
    branches: int = 0  # that it has seen begin
    counted: tuple[Version, int] = (Version(0, 0), 0)  # its model and serial, when it last signed
    was_empty: bool = False  # it had no rows then, so a release rightly lists none
    counted_before: dict[str, int] = {}  # by deletion: the last serial whose counts may hold it
    barred: tuple[Version, int] = (Version(0, 0), 0)  # from this release on, serials up to this


def memory(store: DeviceStore) -> Memory:
    return Records(store.database, "meta", Memory).get(_KEY) or Memory()


def witnessed(store: DeviceStore) -> Witnessed | None:
    known = memory(store)
    if known.release is None:
        return None
    return Witnessed(known.release.version, known.epoch, known.size, known.cosignature, known.alarm)


def note_counting(store: DeviceStore, model: Version, serial: int, is_empty: bool) -> list[str]:
    """Before it signs counts. Returns the deletions that those come after."""
    withdrawn = (pending.withdrawal.id for pending in store.withdrawals.values())
    deletions = [*withdrawn, *(e.selector.id for e in store.erasures.values() if not e.withdrawal)]
    with _editing(store) as known:
        known.counted_before = dict.fromkeys(deletions, known.counted[1]) | known.counted_before
        known.counted, known.was_empty = max(known.counted, (model, serial)), is_empty
    return deletions


def see(store: DeviceStore, proof: ReleaseProof) -> None:
    known, release = memory(store), proof.release
    if proof.old_size != known.size or release == known.release:
        return  # it answers an earlier hello
    epoch = release.version.epoch
    try:
        root = root_of(leaf(release), proof.size - 1, proof.size, proof.inclusion)
        checkpoint = Checkpoint(origin_of(store.profile.fleet.id, epoch), proof.size, root)
        verify(store.fleet.present_keys.signing, proof.signature, checkpoint.text)
    except VerificationError as error:
        raise Rejected("malformed", str(error)) from error
    if known.release and release.version <= known.release.version:
        return _alarm(store, f"the log has gone back from model {known.release.version}")
    has_grown = epoch > known.epoch or is_consistent(
        (known.size, known.root), (proof.size, root), proof.consistency
    )
    with store.change(), _editing(store) as known:
        known.release, known.listing, known.alarm = release, _listing(store, proof), ""
        if has_grown:
            known.branches += 0 < known.epoch < epoch
            known.epoch, known.size, known.root = epoch, proof.size, root
        known.cosignature = checkpoint.cosign(store.identity, max(0, int(time.time())))
        problem = _problem(known) if has_grown else "is in a log that has been rewritten"
        if problem:
            _raise(known, f"model {release.version} {problem}")
    return None


def require_logged(store: DeviceStore, model: Model) -> None:
    known = memory(store)
    if not (release := known.release) or release.version != model.version:
        raise Rejected("stale", "not the model that it was last shown in the log")
    if release.digest != model.digest:
        _alarm(store, f"model {model.version} is not the one in the log, and was refused")
        raise Rejected("bad signature", "not the model in the log")
    forest = model.encoder.forest
    if forest and forest.partitions and not release.solve:
        _alarm(store, f"model {model.version} was logged without its inputs")


def hold_to(store: DeviceStore, removal: Removal) -> None:
    """A receipt says that counts of this device have left the model."""
    asked = removal.request
    if not removal.affected:
        return
    with _editing(store) as known:
        name = asked.order.id if asked.order else ""
        if asked.consent:
            name = withdrawal_id(asked.consent.withdrawal)
        serial = known.counted_before.get(name, known.counted[1])
        since, barred = known.barred
        known.barred = (
            max(since, removal.after.version),
            max(barred, _EVERY_SERIAL if asked.scope == "device" else serial),
        )
    if known.release and (problem := _problem(known)):
        _alarm(store, f"model {known.release.version} {problem}")


def remarks(known: Memory) -> list[str]:
    """What its owner should know, though the coordinator has declared it."""
    told = (
        [f"the coordinator was restored from a backup {known.branches} time(s)"]
        if known.branches
        else []
    )
    if known.release and (listing := known.listing) and listing.serial != listing.asked:
        says = f"model {known.release.version} says that it has"
        if listing.digest:
            told.append(f"{says} earlier counts than this gateway was last asked for")
        elif not known.was_empty:
            told.append(f"{says} none of this gateway's counts")
    return told


def _listing(store: DeviceStore, proof: ReleaseProof) -> Listing | None:
    listed, solve = proof.listed, proof.release.solve
    if listed and solve and listed.listing.key == store.identity.public.signing:
        with suppress(VerificationError):
            verify_inclusion(
                listed.listing.leaf, listed.index, listed.size, listed.proof, solve.inputs
            )
            return listed.listing
    return None


def _problem(known: Memory) -> str:
    (model, serial), release, listing = known.counted, known.release, known.listing
    if not (release and release.solve and serial):
        return ""
    if listing is None:
        return "does not list this gateway's counts" if release.version > model else ""
    since, barred = known.barred
    is_own = listing.digest and (barred == _EVERY_SERIAL or not listing.is_inherited)
    if is_own and release.version >= since and listing.serial <= barred:
        return "still has counts that a receipt says were removed"
    is_later = release.version > model and release.version.epoch == model.epoch
    if is_later and listing.asked < serial:
        return "hides that this gateway has given later counts"
    return ""


def _alarm(store: DeviceStore, problem: str) -> None:
    if memory(store).alarm != problem:
        with store.change(), _editing(store) as known:
            _raise(known, problem)


def _raise(known: Memory, problem: str) -> None:
    known.alarm, known.cosignature = problem, b""
    known.alarms = [*known.alarms, problem][-_MOST_ALARMS:]
    log.error("ALARM: %s", problem)


@contextmanager
def _editing(store: DeviceStore) -> Iterator[Memory]:
    with store.database.transaction():
        yield (known := memory(store))
        Records(store.database, "meta", Memory)[_KEY] = known
