"""Solve a forest again from the inputs that its release has logged, and hold it to a removal."""

from collections import Counter

import msgspec
import numpy as np
from msgspec import Struct

from protocol.crypto.merkle import Tree
from protocol.errors import Rejected, VerificationError
from protocol.model.manifest import Classes, Model
from protocol.model.ridge import FULL_WEIGHT, Head, weight_of
from protocol.model.statistics import Statistics
from protocol.parsing import unpack
from protocol.receipts.inputs import (
    OWN_ROWS,
    Input,
    Inputs,
    Listing,
    SignedInput,
    deletion_id,
    own_digest,
)
from protocol.receipts.log import Solve
from protocol.receipts.statement import Removal
from protocol.receipts.withdrawal import Wipe, withdrawal_id

# Of a weight before its rounding to 16 bits. Two solvers differ more the more rows there are.
_TOLERANCE, _TOLERANCE_A_ROW = 1e-9, 2e-15


class Recomputed(Struct, frozen=True):
    model: str
    devices: int  # whose signed counts it was solved from
    own_rows: int  # of the coordinator, for which no device has signed
    tolerance: float
    # As the release declares it, devices that were asked to count and
    left_out: int  # have no counts in it,
    outdated: int  # or only earlier ones;
    inherited: int  # and those whose counts are under a key from before a re-imaging.
    excluded: list[str]  # classes that stay in the model, and were not solved for


def recompute(
    packed: bytes, model: Model, solve: Solve | None, removal: Removal
) -> tuple[Recomputed, set[bytes]]:
    """Raises unless the model is what its inputs give, and those are free of the removed data.

    It also returns the keys of the devices that have an input.
    """
    if solve is None or model.encoder.forest is None:
        raise VerificationError(f"model {model.version} has logged no inputs")
    try:
        given = unpack(packed, msgspec.msgpack.Decoder(Inputs))
    except Rejected as error:
        raise VerificationError(f"the inputs cannot be read: {error}") from error
    listed = _listed(given, solve)
    parts = (_weighted(each, given.inputs[each.device], model, solve, removal) for each in listed)
    totals = Statistics.total(Statistics.nothing(len(model.classes.names)), parts)
    if misfits := count_misfits(model, solve, totals):
        raise VerificationError(
            f"solving again gives other weights than model {model.version} has ({misfits:,} differ)"
        )
    devices, own = [each for each in listed if each.device != OWN_ROWS], given.inputs.get(OWN_ROWS)
    found = Recomputed(
        str(model.version),
        len(devices),
        sum(own.counts.rows) if own else 0,
        _tolerance(totals),
        left_out=sum(bool(each.asked and not each.digest) for each in given.listings),
        outdated=sum(each.serial != each.asked for each in devices),
        inherited=sum(each.is_inherited for each in devices),
        excluded=[model.classes.names[i] for i in model.classes.live if i in solve.excluded],
    )
    return found, {each.key for each in devices}


def count_misfits(model: Model, solve: Solve, totals: Statistics) -> int:
    """The weights that no value within the tolerance of the solution would round to."""
    names, encoder, tolerance = model.classes.names, model.encoder, _tolerance(totals)
    unused = [*solve.excluded, *range(solve.classes, len(names))]
    classes = Classes(names, model.classes.benign, [i for i in unused if 0 <= i < len(names)])
    head, used = Head(solve.ridge, solve.tilt), np.ones(encoder.leaves, bool)
    table = head.solve(totals, used, classes, encoder.width, _by_elimination).ravel()
    low, high = ((table + d).astype(np.float32).astype(np.float16) for d in (-tolerance, tolerance))
    return int((~((low <= model.weights) & (model.weights <= high))).sum())


def _tolerance(totals: Statistics) -> float:
    return _TOLERANCE + _TOLERANCE_A_ROW * int(totals.rows.sum()) / FULL_WEIGHT


def _listed(given: Inputs, solve: Solve) -> list[Listing]:
    """Those that have an input."""
    listings = given.listings
    if Tree([each.leaf for each in listings]).root != solve.inputs:
        raise VerificationError("the list of inputs is not the one in the log")
    names = Counter(name for each in listings for name in (each.device, each.key) if name)
    if max(names.values(), default=1) > 1:
        raise VerificationError("the list of inputs has a device twice")
    listed = [each for each in listings if each.digest]
    if {each.device for each in listed} != given.inputs.keys():
        raise VerificationError("the inputs are not those that the log lists")
    return listed


def _weighted(
    listing: Listing, given: Input, model: Model, solve: Solve, removal: Removal
) -> Statistics:
    try:
        counts = _counts(given, model)
        if listing.device == OWN_ROWS:
            if own_digest(given.counts, given.salt) != listing.digest:
                raise VerificationError("is not the one in the log")
            return counts * FULL_WEIGHT
        if not (signed := given.signed) or signed.digest != listing.digest:
            raise VerificationError("is not the one in the log")
        stated = signed.verified(removal.fleet, counts, model.encoder, model.classes)
        claimed = listing.device, listing.serial, listing.is_inherited
        if (stated.device, stated.serial, signed.key != listing.key) != claimed:
            raise VerificationError("was signed by another device, or at another time")
        if _predates(signed, given, removal):
            raise VerificationError("is from before the removal")
    except (Rejected, VerificationError) as error:
        problem = error if isinstance(error, VerificationError) else f"is not authentic ({error})"
        raise VerificationError(f"the input of {listing.device} {problem}") from error
    return counts * weight_of(int(counts.rows.sum()), solve.most_rows)


def _counts(given: Input, model: Model) -> Statistics:
    """No signature covers the rows by class, so they must follow from the cells."""
    counts, classes, leaves = given.counts.unpack(), len(model.classes.names), model.encoder.leaves
    if (np.diff(counts.cells, prepend=-1, append=classes * leaves**2) <= 0).any():
        raise Rejected("malformed", "cells are out of order or range")
    labels, first, second = counts.places(leaves)
    singles = np.bincount(labels, counts.counts * (first == second), classes)
    if not np.array_equal(singles, counts.rows * model.encoder.width):
        raise Rejected("implausible", "the cells are inconsistent with their count")
    if counts.rows[model.classes.masked].any():
        raise VerificationError("still counts a forgotten class")
    return counts


def _predates(signed: SignedInput, given: Input, removal: Removal) -> bool:
    """Whether these counts may hold what was removed."""
    asked, stated = removal.request, signed.stated
    is_asker = bool(asked.consent and asked.consent.key == signed.key)
    if asked.scope == "device":
        return is_asker or stated.device in asked.subjects
    if asked.consent:
        name = deletion_id(withdrawal_id(asked.consent.withdrawal))
        return is_asker and bool(removal.affected) and name not in stated.deletions
    if not (asked.order and removal.erased and asked.orders(stated.device)):
        return False
    if deletion_id(asked.order.id) in stated.deletions or stated.device in removal.erased.awaited:
        return False
    wipe = Wipe.verify(given.wipe, signed.key, removal.fleet) if given.wipe else Wipe()
    return asked.order.id not in wipe.erasures or wipe.erasures[asked.order.id].flows > 0


def _by_elimination(upper: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Another way than the coordinator's, and one that needs only numpy."""
    upper += np.triu(upper, 1).T
    try:
        return np.linalg.solve(upper, table)
    except np.linalg.LinAlgError as error:
        raise VerificationError("the logged settings have no solution") from error
