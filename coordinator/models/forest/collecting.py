"""Bring the statistics up to date: with all rows for a run, and with fewer for a removal."""

import msgspec
import numpy as np

from coordinator.data.splitting import plain_digests
from coordinator.store.ledger import HOUSE, Draft, OwnerStatistics
from coordinator.store.own_rows import OwnRows
from coordinator.training import aggregation
from coordinator.training.environment import Environment, Participant
from protocol.arrays import Ints
from protocol.crypto.keys import sha256
from protocol.errors import Rejected
from protocol.model.encoder import Encoder
from protocol.model.statistics import MOST_CELLS, MOST_ROWS, Statistics
from protocol.parsing import unpack
from protocol.wire.steps import Tallied, Tally

COUNTED_ROW = np.dtype([("digest", "<u8"), ("label", "<u2"), ("copies", "<u4")])
_REPLY = msgspec.msgpack.Decoder(Tallied)
_PAGE = 2**14
_ROUNDING = 1e-9  # for each row


def collect(
    env: Environment, draft: Draft, devices: list[Participant], *, recount: bool = False
) -> list[Participant]:
    """Ask those of `devices` that are online. Returns the ones whose statistics are now current.

    A `recount` covers only the rows that the ledger holds of a device, so no count may rise.
    """
    online, most = [d for d in devices if env.is_online(d.name)], env.recipe.devices_per_round
    current = []
    for start in range(0, len(online), most):
        env.progress("collecting statistics", start / len(online))
        current += _ask(env, draft, online[start : start + most], recount)
    return current


def _ask(
    env: Environment, draft: Draft, devices: list[Participant], recount: bool
) -> list[Participant]:
    held = {device.name: env.ledger.statistics_of(draft, device.pseudonym) for device in devices}
    encoder = env.ledger.base_under(draft).encoder
    other = None if encoder == env.model.encoder else encoder

    def step(device: Participant) -> Tally:
        owned, tallies = held[device.name], env.ledger.tallies_of(device.pseudonym)
        known = (owned.packed.digest(), owned.tally) if owned else (b"", 0)
        return Tally(*known, other, recount, held=tallies, device=device.pseudonym, serial=serial)

    serial = env.note_counting(devices) if encoder.forest and encoder.forest.partitions else 0
    steps = {device.name: step(device) for device in devices}
    replies = env.ask(
        steps, lambda data: (unpack(data, _REPLY), sha256(data)), env.seed(), env.timeout
    )
    accepted = []
    for device in (device for device in devices if device.name in replies):
        (reply, _), owned = replies[device.name], held[device.name]
        try:
            counted = _checked(env, encoder, owned, reply, recount)
            if serial:
                _check_signature(env, encoder, device, serial, reply, counted)
        except Rejected as rejection:
            env.drop(rejection)
            continue
        draft.statistics[device.pseudonym] = OwnerStatistics.of(
            device.pseudonym,
            device.source,
            counted,
            encoder.leaves,
            tally=reply.number,
            signed=reply.signed if serial else None,
        )
        accepted.append(device)
    digests = {device.pseudonym: replies[device.name][1] for device in accepted}
    draft.commitments.append(aggregation.round_commitment(draft.commitments, digests))
    return accepted


def _checked(
    env: Environment, encoder: Encoder, held: OwnerStatistics | None, reply: Tallied, recount: bool
) -> Statistics:
    if len(reply.packed.rows) != env.classes or (reply.is_change and held is None):
        raise Rejected("malformed", "the statistics do not fit what was asked")
    statistics = reply.packed.unpack()
    before = held.packed.unpack() if held else Statistics.nothing(env.classes)
    if reply.is_change:
        if not (len(statistics.cells) or statistics.rows.any()):
            return before
        statistics += before
    check_plausible(statistics, encoder.width, encoder.leaves)
    if statistics.rows[env.model.classes.masked].any():
        raise Rejected("implausible", "it counts rows of a forgotten class")
    if recount and statistics.exceeds(before):
        raise Rejected("implausible", "a count rose in a removal")
    return statistics


def _check_signature(
    env: Environment,
    encoder: Encoder,
    device: Participant,
    serial: int,
    reply: Tallied,
    counted: Statistics,
) -> None:
    """Or one device could make every later audit fail."""
    if not (signed := reply.signed) or signed.key != device.key:
        raise Rejected("bad signature", "it has not signed its counts")
    stated = signed.verified(env.fleet_id, counted, encoder, env.model.classes)
    if (stated.device, stated.serial, len(stated.parts)) != (device.pseudonym, serial, env.classes):
        raise Rejected("bad signature", "it has signed for another task")


def count_own_rows(env: Environment, draft: Draft, *, recount: bool = False) -> None:
    """As `collect`, for the coordinator's seed rows."""
    source, rows = env.own_source, env.raw_seed_rows()  # in this order, as they may change
    held = env.ledger.statistics_of(draft, HOUSE)
    if recount and held and held.own_rows is not None:
        rows = _among(rows, held.own_rows)
    own = own_statistics(rows, env.ledger.base_under(draft).encoder, env.classes, source)
    if recount and own and (not held or own.packed.unpack().exceeds(held.packed.unpack())):
        own = None
    draft.statistics[HOUSE] = own


def own_statistics(
    rows: OwnRows, encoder: Encoder, classes: int, source: str
) -> OwnerStatistics | None:
    examples = rows.examples(encoder)
    by_class = (examples[examples.labels == label] for label in range(classes))
    pages = (
        [
            (each.inputs[at : at + _PAGE].astype(np.int64), each.copies[at : at + _PAGE])
            for at in range(0, len(each), _PAGE)
        ]
        for each in by_class
    )
    counted, listed = Statistics.count(pages, encoder.leaves), np.sort(_listed(rows)).tobytes()
    return OwnerStatistics.of(HOUSE, source, counted, encoder.leaves, own_rows=listed)


def _listed(rows: OwnRows) -> np.ndarray:
    digests = (int.from_bytes(digest[:8], "little") for digest in plain_digests(rows.flows))
    return np.array(list(zip(digests, rows.labels, rows.copies, strict=True)), COUNTED_ROW)


def _among(rows: OwnRows, listed: bytes) -> OwnRows:
    """Each row with no more copies than the list has of it."""
    most = {(digest, label): n for digest, label, n in np.frombuffer(listed, COUNTED_ROW).tolist()}
    copies = [min(n, most.get((digest, label), 0)) for digest, label, n in _listed(rows).tolist()]
    return msgspec.structs.replace(rows, copies=copies).only(np.array(copies, np.int64) > 0)


def check_plausible(statistics: Statistics, trees: int, leaves: int) -> None:
    """Reject statistics that no real rows could produce. They may still be of invented rows.

    `leaves` are those of the whole forest.
    """
    rows, cells, counts = statistics.rows, statistics.cells, statistics.counts
    if (rows < 0).any() or (counts <= 0).any():
        raise Rejected("implausible", "a count is negative")
    if rows.sum() > MOST_ROWS or len(cells) > MOST_CELLS:
        raise Rejected("oversized", "too many rows")
    if (np.diff(cells, prepend=-1, append=len(rows) * leaves * leaves) <= 0).any():
        raise Rejected("malformed", "cells are out of order or range")
    labels, first, second = statistics.places(leaves)
    if (first > second).any():
        raise Rejected("implausible", "a cell under the diagonal makes it asymmetric")
    for label in np.union1d(labels, np.flatnonzero(rows)):
        own = slice(*np.searchsorted(labels, [label, label + 1]))
        reached, places = np.unique(np.stack([first[own], second[own]]), return_inverse=True)
        table, (down, across) = np.zeros((len(reached),) * 2), places.reshape(2, -1)
        table[down, across] = table[across, down] = counts[own]
        _check_class(table, reached * trees // leaves, trees, int(rows[label]))


def _check_class(table: np.ndarray, tree_of: Ints, trees: int, rows: int) -> None:
    """Each row reaches one leaf of every tree, so every way of summing must agree."""
    in_tree, singles = np.eye(trees)[tree_of], table.diagonal()
    if (singles @ in_tree != rows).any() or (table @ in_tree != singles[:, None]).any():
        raise Rejected("implausible", "the cells are inconsistent with their count")
    try:
        np.linalg.cholesky(table + _ROUNDING * rows * np.eye(len(table)))
    except np.linalg.LinAlgError as error:
        raise Rejected("implausible", "the cells are no sum of squares") from error
