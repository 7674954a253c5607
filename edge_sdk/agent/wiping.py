"""Carry out orders to wipe, and sign for what is gone."""

from msgspec import Struct

from edge_sdk.common.storage.database import Records
from edge_sdk.common.storage.files import write_atomically
from edge_sdk.store import erasing, sample
from edge_sdk.store.folder import DeviceStore
from protocol.crypto.keys import Signed
from protocol.model.manifest import Version
from protocol.origins import Clock
from protocol.receipts.selector import Selector
from protocol.receipts.withdrawal import Wipe, acknowledgement

_ERASED_FILE = "erased"  # rescind-purge.path watches it


class _Done(Struct):
    """Written after the deletion, so that one which was cut short is redone and never claimed."""

    withdrawals: list[str] = []  # those that were wiped ahead of their receipts
    removed: bool = False


class Wiper:
    def __init__(self, store: DeviceStore) -> None:
        self._store, self._records = store, Records(store.database, "meta", _Done)
        self._stated: Wipe | None = None
        self._unacknowledged: Signed | None = None

    def wipe_all(self) -> bool:
        """Whether that was still to be done."""
        if self._done().removed and not self._store.model():
            return False
        self._store.wipe()
        self._note(_Done(removed=True))
        return True

    def wipe_withdrawn(self, withdrawal: str) -> bool:
        """Whether that was still to be done."""
        done = self._done()
        if withdrawal in done.withdrawals:
            return False
        self._store.wipe_withdrawn(withdrawal)
        waiting = {pending.withdrawal.id for pending in self._store.open_withdrawals()}
        self._note(_Done([*waiting.intersection(done.withdrawals), withdrawal], done.removed))
        return True

    def erase(self, orders: list[Selector], clock: Clock) -> bool:
        """Whether anything was still to be done, as it also is after a crash on the way."""
        store = self._store
        for order in orders:
            if store.erasures.get(order.id) is None:
                erasing.erase(store, order, clock)
        unscrubbed = [each for each in store.erasures.values() if not each.is_scrubbed]
        if not unscrubbed:
            return False
        has_rolled = sample.state(store).admissions > 0  # and so may have scraps of any flow
        store.scrub(rebuild=has_rolled or any(e.found.flows or e.withdrawal for e in unscrubbed))
        write_atomically(store.folder / _ERASED_FILE, b"")
        with store.change():
            for erasure in unscrubbed:
                erasure.is_scrubbed = True
                store.erasures[erasure.selector.id] = erasure
        return True

    def statement(self, model: Version | None) -> Signed | None:
        """For a hello, unless the coordinator has it already."""
        store, done = self._store, self._done()
        gone = [
            pending.withdrawal.id
            for pending in store.withdrawals.values()
            if pending.state == "deployed" or pending.withdrawal.id in done.withdrawals
        ]
        ordered = (e for e in store.erasures.values() if e.is_scrubbed and not e.withdrawal)
        wipe = Wipe(model, gone, erasures={each.selector.id: each.found for each in ordered})
        if done.removed and model is None:
            wipe = Wipe(removed=True)
        if wipe != self._stated:
            self._stated = wipe
            self._unacknowledged = wipe.sign(store.identity, store.profile.fleet.id)
        return self._unacknowledged

    def acknowledge(self, noted: bytes) -> None:
        if self._unacknowledged and noted == acknowledgement(self._unacknowledged):
            self._unacknowledged = None

    def restate(self) -> None:
        self._stated = None

    def _done(self) -> _Done:
        return self._records.get("wiped") or _Done()

    def _note(self, done: _Done) -> None:
        with self._store.change():
            self._records["wiped"] = done
