"""Verify a receipt offline, and repeat its canary test on a model."""

import re
import zipfile
import zlib
from functools import partial
from pathlib import Path, PurePosixPath

from msgspec import Struct
from msgspec.structs import replace

from edge_sdk.common import recomputing
from edge_sdk.common.learning.runtime import runtime_of
from edge_sdk.common.recomputing import Recomputed
from edge_sdk.common.storage.files import StrPath, read_bounded
from edge_sdk.common.storage.layout import MODEL_FILE
from protocol.crypto.keys import from_pem
from protocol.errors import InvalidInput, Rejected, Unmet, VerificationError
from protocol.model import canary
from protocol.model.manifest import Model
from protocol.parsing import from_json
from protocol.receipts import receipt, withdrawal
from protocol.receipts.log import ModelReleased, RequestReceived, Witnesses
from protocol.receipts.selector import Selector, network
from protocol.receipts.statement import CanaryTest, Removal
from protocol.wire.channel import MAX_MESSAGE

BUNDLED_RECEIPT, BUNDLED_DESCENT, BUNDLED_WIPES = "receipt.json", "descent.json", "wipes.json"
BUNDLED_CERTIFICATE, BUNDLED_OPENING = "certificate.html", "opening.txt"
BUNDLED_WITNESSES, BUNDLED_INPUTS = "witnesses.json", "inputs.msgpack"
_PARTS = {  # and the most bytes of each
    BUNDLED_RECEIPT: receipt.MAX_RECEIPT,
    BUNDLED_DESCENT: receipt.MAX_RECEIPT,
    BUNDLED_OPENING: 1024,
    BUNDLED_WIPES: MAX_MESSAGE,
    BUNDLED_WITNESSES: MAX_MESSAGE,
    BUNDLED_INPUTS: 2**32,
    MODEL_FILE: MAX_MESSAGE,
}
_ARITHMETIC_TOLERANCE = 0.05  # in z, between processors


class Retest(Struct, frozen=True):
    device: str
    z: float
    passed: bool


class Assurance(Struct, frozen=True, omit_defaults=True):
    """What there is beyond the coordinator's own word."""

    witnesses: int = 0  # gateways that have cosigned a log with the request and its model
    has_inputs: bool = False
    recomputed: Recomputed | None = None
    input_witnesses: int = 0  # of the recomputed inputs, those whose gateway cosigned their listing
    restores: int = 0  # between the cleaned model and today's, each of which began a branch


class Verification(Struct, frozen=True, omit_defaults=True):
    """What an authentic receipt says, and what repeating its tests found."""

    forgetting_shown: bool
    removal: Removal
    retests: list[Retest]
    outstanding: list[str] | None = None  # who has yet to sign for a wipe, if a bundle tells
    assurance: Assurance = Assurance()


def verify(
    receipt_file: StrPath,
    key: StrPath,
    model: StrPath | None = None,
    *,
    address: str | None = None,
    opening: str | None = None,
    recompute: bool = False,
) -> Verification:
    """Raises `VerificationError` unless the receipt, and the model if given, are authentic.

    A bundle from `rescind export`, as a folder or a zip file, may stand for the receipt. With an
    `address`, it also raises `Unmet` unless the receipt is of an erasure that covers it. That takes
    the request's `opening`, which the asker's bundle brings. `recompute` takes an audit bundle,
    and raises unless its model is what inputs give that are free of the removed data.
    """
    files = _read(Path(receipt_file))
    if model and MODEL_FILE in files:
        raise InvalidInput(f"{receipt_file} holds a model already; leave the other one out")
    if recompute and not {BUNDLED_INPUTS, MODEL_FILE} <= files.keys():
        raise InvalidInput(f"{receipt_file} has no inputs; ask for `rescind export --audit`")
    public = from_pem(read_bounded(key, 2**16))
    try:
        removal = receipt.verify(files[BUNDLED_RECEIPT], public)
    except VerificationError as error:
        raise VerificationError(f"{receipt_file} is not authentic: {error}") from error
    if address is not None:
        bundled = files.get(BUNDLED_OPENING, b"").decode(errors="replace")
        _check_address(removal.request.selector, address, opening or bundled)
    outstanding = None
    if BUNDLED_WIPES in files:
        outstanding = withdrawal.outstanding(files[BUNDLED_WIPES], public, removal)
    cosigners = partial(_cosigners, files.get(BUNDLED_WITNESSES), public, removal)
    assurance = Assurance(len(cosigners(removal.after)), BUNDLED_INPUTS in files)
    if (packed := read_bounded(model, MAX_MESSAGE) if model else files.get(MODEL_FILE)) is None:
        return Verification(removal.is_shown, removal, [], outstanding, assurance)
    try:
        tested = Model.from_bytes(packed, public)
    except Rejected as error:
        named = model or MODEL_FILE
        raise VerificationError(f"{named} is not a model signed with this key ({error})") from error
    _check_succession(removal, tested)
    if not model:
        line = receipt.verify_descent(files.get(BUNDLED_DESCENT, b""), public, removal, tested)
        assurance = replace(assurance, restores=len({each.version.epoch for each in line}) - 1)
        if recompute:
            found, keys = recomputing.recompute(
                files[BUNDLED_INPUTS], tested, line[-1].solve, removal
            )
            checked = len(keys & cosigners(line[-1]))
            assurance = replace(assurance, recomputed=found, input_witnesses=checked)
    retests = [_retest(test, tested, removal) for test in removal.canaries]
    masked = {tested.classes.names[index] for index in tested.classes.masked}
    holds = all(retest.passed for retest in retests) and masked.issuperset(removal.masked)
    return Verification(removal.is_shown and holds, removal, retests, outstanding, assurance)


def canary_z(model: Model, secret: canary.Canary, live: list[int]) -> float:
    inputs, _ = secret.rows(model.encoder.width)
    return secret.z(runtime_of(model).predict(model.weights, inputs)[0], live)


def _read(path: Path) -> dict[str, bytes]:
    """The parts of a bundle by their names, or else the receipt alone."""
    if path.is_dir():
        there = (name for name in _PARTS if name == BUNDLED_RECEIPT or (path / name).exists())
        return {name: read_bounded(path / name, _PARTS[name]) for name in there}
    if not (path.is_file() and zipfile.is_zipfile(path)):
        return {BUNDLED_RECEIPT: read_bounded(path, receipt.MAX_RECEIPT)}
    try:
        with zipfile.ZipFile(path) as archive:
            parts = [(PurePosixPath(each.filename).name, each) for each in archive.infolist()]
            if [name for name, _ in parts].count(BUNDLED_RECEIPT) != 1:
                raise InvalidInput(f"{path} is not one bundle; it needs one {BUNDLED_RECEIPT}")
            known = {name: each for name, each in parts if name in _PARTS}
            return {name: archive.open(each).read(_PARTS[name]) for name, each in known.items()}
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InvalidInput(f"{path} cannot be unpacked ({error}); download it again") from error


def _cosigners(
    data: bytes | None, key: bytes, removal: Removal, release: ModelReleased
) -> set[bytes]:
    if data is None:
        return set()
    try:
        entries = RequestReceived(removal.request.commitment()), removal.after, release
        return from_json(data, Witnesses).of(entries, key, removal.fleet)
    except (Rejected, VerificationError) as error:
        raise VerificationError(f"the witnesses' checkpoints do not hold: {error}") from error


def _check_address(selector: Selector | None, address: str, opening: str) -> None:
    network(address)
    if selector and selector.is_keyed:
        if not re.fullmatch("[0-9a-fA-F]{32}", opening.strip()):
            raise InvalidInput(
                f"only the request's opening can show its address: give the asker's bundle, or "
                f"the 32 characters of its {BUNDLED_OPENING} as --opening"
            )
        selector = selector.opened(bytes.fromhex(opening.strip()))
    if not (selector and selector.covers(address)):
        raise Unmet(f"the receipt is authentic, but it is not about {address.strip()}")


def _check_succession(removal: Removal, model: Model) -> None:
    if model.version < removal.after.version:
        raise VerificationError(
            f"model {model.version} is older than the removal; use {removal.after.version} or later"
        )
    if model.version == removal.after.version and model.digest != removal.after.digest:
        raise VerificationError(f"model {model.version} is not the one that the receipt names")


def _retest(test: CanaryTest, model: Model, removal: Removal) -> Retest:
    z = canary_z(model, test.canary, [index for index in test.live if index in model.classes.live])
    is_the_same = model.digest == (test.model or removal.after.digest)
    if is_the_same and abs(z - test.after) > _ARITHMETIC_TOLERANCE:
        raise VerificationError(f"the receipt states z = {test.after:.2f}, the model gives {z:.2f}")
    return Retest(test.device, round(z, 3), test.lowest <= z <= test.highest)
