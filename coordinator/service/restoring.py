"""Rebuild a fleet's folder from a backup, without bringing back what was removed since."""

import logging
import os
import secrets
import shutil
import time
from contextlib import closing
from pathlib import Path

from coordinator.fleet import bans
from coordinator.fleet.pki import broker_files
from coordinator.models import family_of
from coordinator.service.backups import receipt_files
from coordinator.service.loop import Service
from coordinator.service.repeating import RepeatIntake, subjects
from coordinator.store.folder import DATABASE, Store
from coordinator.store.ledger import Balance
from coordinator.store.own_rows import PARTS
from coordinator.store.records import Request
from coordinator.training import release
from coordinator.wording import abridged
from edge_sdk.common.storage.files import new_folder, read_bounded, unreadable
from protocol.errors import Damaged, RescindError, VerificationError
from protocol.model.manifest import Version
from protocol.parsing import from_json
from protocol.receipts import receipt
from protocol.receipts.log import BranchBegun
from protocol.receipts.statement import Removal
from protocol.receipts.withdrawal import Withdrawal

log = logging.getLogger("rescind.restore")


def restore(backup: Path, folder: Path, receipts: list[Path], compute: str) -> None:
    """The folder appears only once every removal has been repeated and audited."""
    with new_folder(folder) as staging:
        store = _open_copy(backup, staging)
        with closing(store.database):
            missed = _missed(store, receipts)
            with store.database.transaction():
                _shut_out_again(store, receipts)
                _begin_epoch(store)
                for removal, signed in missed:
                    _keep_original(store, removal, signed)
            _warn_of_gaps(store)
            _warn_of_later_keys(store, [signed for _, signed in missed])
            service = Service.alone(store, compute)
            intake, base = RepeatIntake(store, secrets.token_bytes), store.ledger.base
            for removal, _ in missed:
                intake.repeat(removal, service)
                _warn_of_strangers(store, removal)
            _warn_of_later_classes(store, [removal for removal, _ in missed])
            _reconsider_base(store, base)
            store.write_files()
            bans.record(store)
            broker_files.refresh(store, home=folder)


def _open_copy(backup: Path, staging: Path) -> Store:
    (copy := staging / DATABASE).touch(mode=0o600)
    try:
        shutil.copyfile(backup, copy)
    except OSError as error:
        raise unreadable(backup, error) from error
    try:
        store = Store(staging)
        store.database.check()
    except RescindError as error:
        cause = str(error).replace(os.fspath(copy), "it").removesuffix("; restore it from a backup")
        raise Damaged(f"{backup} cannot be restored: {cause}") from error
    store.database.execute("PRAGMA journal_mode = WAL")
    (staging / "receipts").mkdir()
    return store


def _missed(store: Store, paths: list[Path]) -> list[tuple[Removal, bytes]]:
    """The removals that the backup does not know as met, in the order of their models."""
    stages = {r.asked.salt: r.latest.removal.stage for r in store.requests.values() if r.latest}
    missed = {}
    for file in receipt_files(paths):
        signed = read_bounded(file, receipt.MAX_RECEIPT)
        try:
            removal = receipt.verify(signed, store.key)
        except VerificationError as error:
            raise VerificationError(f"{file} is not a receipt of this fleet: {error}") from error
        if removal.stage > stages.get(removal.request.salt, 0):
            stages[removal.request.salt] = removal.stage
            missed[removal.request.salt] = removal, signed
    return sorted(missed.values(), key=lambda pair: (pair[0].after.version, pair[0].request.number))


def _shut_out_again(store: Store, receipts: list[Path]) -> None:
    """Nobody who is shut out in the backup is let in here, whatever has happened since."""
    if (known := bans.latest(store, receipts)) is None:
        log.warning(
            "there is no recent %s beside the receipts, so repeat every `revoke` and `pause` since "
            "the backup, before you serve", bans.FILE,
        )  # fmt: skip
    if ended := store.tokens.keep_only(known.tokens if known else set()):
        log.warning("these tokens are or may be revoked, and no longer work: %s", abridged(ended))
    if known:
        for member in store.members.values():
            member.revoked |= known.shuts_out(member)
            member.paused |= member.pseudonym in known.paused
            store.members[member.name] = member


def _begin_epoch(store: Store) -> None:
    """From the clock, since the backup cannot know of other restores that devices have seen."""
    for run in store.runs.unfinished():
        run.state, run.note = "failed", "the fleet was restored from a backup"
        store.runs[run.number] = run
    old, paused = store.model, {m.pseudonym for m in store.members.values() if m.paused}
    classes = old.classes.masking(store.excluded_classes())
    without = family_of(store.network).paused(store.ledger, classes, paused) if paused else None
    draft = without or store.ledger.draft()
    version = Version(max(int(time.time()), old.version.epoch + 1), 1)
    store.log.append(BranchBegun(version.epoch, old.version.epoch))
    model = release.sign(store, draft, old.classes, old.graphs, version)
    release.put_in_service(store, draft, model, "a backup")


def _keep_original(store: Store, removal: Removal, signed: bytes) -> None:
    """So that its number stays taken, and its device can still fetch the receipt."""
    asked, members = removal.request, subjects(store, removal)
    taken = store.requests.get(asked.number)
    if taken and taken.asked.salt != asked.salt:
        return
    names = [member.name for member in members] or ([] if asked.order else asked.subjects)
    request = Request(
        asked, names, [], [], state="deployed", removal=removal, receipt=signed,
        serial=store.next_serial(),
    )  # fmt: skip
    if consent := asked.consent:
        request.withdrawal = Withdrawal.verify(consent.withdrawal, consent.key, removal.fleet).id
    store.requests[asked.number] = request
    if not removal.is_complete:
        store.incomplete |= {asked.number}
    for member in members:
        member.requests = sorted({*member.requests, asked.number})
        store.members[member.name] = member


def _warn_of_gaps(store: Store) -> None:
    numbers = range(1, store.requests.next_number())
    if gaps := [str(number) for number in numbers if store.requests.get(number) is None]:
        log.warning("no receipt for request %s: what it removed may be back", abridged(gaps))


def _warn_of_later_keys(store: Store, receipts: list[bytes]) -> None:
    signatures = (s for each in receipts for s in from_json(each, receipt.Receipt).signatures)
    if any(len(each.handovers) > len(store.identity.handovers) for each in signatures):
        log.warning(
            "the receipts show a key that is newer than the backup. Devices that have followed it "
            "will not listen; use a later backup, or `rescind enroll --replace` them"
        )


def _warn_of_strangers(store: Store, removal: Removal) -> None:
    """The coordinator has no key of a device that was enrolled after the backup."""
    asked, known = removal.request, {member.pseudonym for member in subjects(store, removal)}
    if (set(removal.affected) - known) & set(removal.unconfirmed):
        log.warning(
            "a device of request %d was enrolled after the backup and had not confirmed its wipe; "
            "it can get no order now, so wipe it by hand",
            asked.number,
        )


def _warn_of_later_classes(store: Store, removals: list[Removal]) -> None:
    """A receipt names only a class that it removes, but its canary tests number them all."""
    seen = max((max(test.live) + 1 for r in removals for test in r.canaries), default=0)
    if (lost := seen - len(store.model.classes.names)) > 0:
        log.warning(
            "the receipts show %d class(es) that were added after the backup, and nothing here "
            "names them; `rescind classes add NAME` brings one back",
            lost,
        )


def _reconsider_base(store: Store, fitted: Balance) -> None:
    """A base that was fitted here lacks the rows that were added since the backup."""
    seed, validation = (sum(store.own_rows[part].copies) for part in PARTS)
    if store.ledger.base == fitted or not (state := family_of(store.network).after_refitting(seed)):
        return
    store.own_rows.start_generation()  # so that the next training from scratch fits another
    log.warning(
        "%s; %s validation rows are left. Devices take this model once you serve: first `rescind "
        "data add` the rows from after the backup, then serve and `rescind train --from-scratch`",
        state,
        f"{validation:,}" if validation else "no",
    )
