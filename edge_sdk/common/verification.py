"""Verify a receipt offline, and repeat its canary test on a model."""

from pathlib import Path

from msgspec import Struct

from edge_sdk.common.learning.runtime import runtime_of
from edge_sdk.common.storage.files import StrPath, read_bounded
from edge_sdk.common.storage.layout import MODEL_FILE
from protocol.crypto.keys import from_pem
from protocol.errors import InvalidInput, Rejected, Unmet, VerificationError
from protocol.model import canary
from protocol.model.manifest import Model
from protocol.receipts import receipt, withdrawal
from protocol.receipts.selector import network
from protocol.receipts.statement import CanaryTest, Removal
from protocol.wire.channel import MAX_MESSAGE

BUNDLED_RECEIPT, BUNDLED_DESCENT, BUNDLED_WIPES = "receipt.json", "descent.json", "wipes.json"
BUNDLED_CERTIFICATE = "certificate.html"
_ARITHMETIC_TOLERANCE = 0.05  # in z, between processors


class Retest(Struct, frozen=True):
    device: str
    z: float
    passed: bool


class Verification(Struct, frozen=True, omit_defaults=True):
    """What an authentic receipt says, and what repeating its tests found."""

    forgetting_shown: bool
    removal: Removal
    retests: list[Retest]
    outstanding: list[str] | None = None  # who has yet to sign for a wipe, if a bundle tells


def verify(
    receipt_file: StrPath, key: StrPath, model: StrPath | None = None, *, address: str | None = None
) -> Verification:
    """Raises `VerificationError` unless the receipt, and the model if given, are authentic.

    A folder from `rescind export` may stand for the receipt. It brings its own model. With an
    `address`, it also raises `Unmet` unless the receipt is of an erasure that covers it.
    """
    bundle = Path(receipt_file) if Path(receipt_file).is_dir() else None
    if bundle and model:
        raise InvalidInput(f"{bundle} holds a model already; leave the other one out")
    if bundle:
        receipt_file, model = bundle / BUNDLED_RECEIPT, bundle / MODEL_FILE
    public = from_pem(read_bounded(key, 2**16))
    try:
        removal = receipt.verify(read_bounded(receipt_file, receipt.MAX_RECEIPT), public)
    except VerificationError as error:
        raise VerificationError(f"{receipt_file} is not authentic: {error}") from error
    selector = removal.request.selector
    if address is not None and not (network(address) and selector and selector.covers(address)):
        raise Unmet(f"the receipt is authentic, but it is not about {address.strip()}")
    if model is None:
        return Verification(removal.forgetting_shown, removal, [])
    try:
        tested = Model.from_bytes(read_bounded(model, MAX_MESSAGE), public)
    except Rejected as error:
        raise VerificationError(f"{model} is not a model signed with this key ({error})") from error
    _check_succession(removal, tested)
    if bundle:
        receipt.verify_descent(
            read_bounded(bundle / BUNDLED_DESCENT, receipt.MAX_RECEIPT), public, removal, tested
        )
    outstanding = None
    if bundle and (bundle / BUNDLED_WIPES).exists():
        confirmations = read_bounded(bundle / BUNDLED_WIPES, MAX_MESSAGE)
        outstanding = withdrawal.outstanding(confirmations, public, removal)
    retests = [_retest(test, tested, removal) for test in removal.canaries]
    masked = {tested.classes.names[index] for index in tested.classes.masked}
    holds = all(retest.passed for retest in retests) and masked.issuperset(removal.masked)
    return Verification(removal.forgetting_shown and holds, removal, retests, outstanding)


def canary_z(model: Model, secret: canary.Canary, live: list[int]) -> float:
    inputs, _ = secret.rows(model.encoder.width)
    return secret.z(runtime_of(model).predict(model.weights, inputs)[0], live)


def _check_succession(removal: Removal, model: Model) -> None:
    if model.version < removal.after.version:
        raise VerificationError(
            f"model {model.version} is older than the removal; use {removal.after.version} or later"
        )
    if model.version == removal.after.version and model.digest != removal.after.digest:
        raise VerificationError(f"model {model.version} is not the one that the receipt names")


def _retest(test: CanaryTest, model: Model, removal: Removal) -> Retest:
    z = canary_z(model, test.canary, [index for index in test.live if index in model.classes.live])
    if model.digest == removal.after.digest and abs(z - test.after) > _ARITHMETIC_TOLERANCE:
        raise VerificationError(f"the receipt states z = {test.after:.2f}, the model gives {z:.2f}")
    return Retest(test.device, round(z, 3), test.lowest <= z <= test.highest)
