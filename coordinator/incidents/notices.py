"""What a run shows with no sample in hand: sites that disagree, and rows that jumped."""

from itertools import zip_longest

import numpy as np

from coordinator.incidents.blame import OWN_ROWS
from coordinator.models.family import Disagreement, ModelFamily
from coordinator.store.folder import Store
from coordinator.store.ledger import HOUSE, Draft
from coordinator.store.records import Member, Notice
from coordinator.store.scores import SiteCells
from protocol.model.manifest import Classes
from protocol.wire.steps import Cell

_LEAST_ROWS = 100  # that are new, or have changed class
_GROWTH = 2.0  # times the rows, and times the growth of the median device
_SHIFT = 0.2  # of one class's share of the rows


def notices(store: Store, family: ModelFamily, draft: Draft) -> list[Notice]:
    classes = store.model.classes.masking(store.excluded_classes())
    members = [member for member in store.members.values() if member.state == "active"]
    names = {member.pseudonym: member.name for member in members} | {HOUSE: OWN_ROWS}
    disagreements = family.disagreements(store.ledger, draft, classes)
    known = [member for member in members if any(member.released_counts) and any(member.counts)]
    usual = float(np.median([sum(m.counts) / sum(m.released_counts) for m in known] or [1]))
    return [
        *(_disagreement(d, names, classes) for d in disagreements if names.keys() >= set(d.owners)),
        *filter(None, (_jump(member, classes, max(1, usual)) for member in known)),
    ]


def relabelled(store: Store, scores: SiteCells) -> list[str]:
    """Sites that have taken back much of what they taught, and so turn the model's answers there.

    Rows are only added, but for a removal. Nobody else can judge a site's own traffic.
    """

    def has_moved(member: Member) -> bool:
        pairs = zip_longest(member.released_counts, member.counts, fillvalue=0)
        lost = sum(max(0, before - after) for before, after in pairs)
        return lost >= max(_LEAST_ROWS, _SHIFT * sum(member.released_counts))

    def has_turned(cells: list[Cell]) -> bool:
        turned = sum(cell.rows for cell in cells if cell.before != cell.after)
        return turned >= _SHIFT * sum(cell.rows for cell in cells)

    return [
        name
        for name, cells in scores.items()
        if has_turned(cells) and has_moved(store.members[name])
    ]


def remember_counts(store: Store) -> None:
    """At a release, for the next run to be compared with."""
    for member in store.members.values():
        if (
            member.state == "active"
            and not member.paused
            and member.released_counts != member.counts
        ):
            member.released_counts = member.counts
            store.members[member.name] = member


def _disagreement(found: Disagreement, names: dict[str, str], classes: Classes) -> Notice:
    sides = sorted(zip((names[owner] for owner in found.owners), found.labels, strict=True))
    sites, labels = [site for site, _ in sides], [classes.names[label] for _, label in sides]
    text = (
        f"{sites[0]} labels as {labels[0]} what {sites[1]} labels as {labels[1]}: up to "
        f"{found.rows:,} rows of each are alike to the model."
    )
    return Notice("disagreement", sites, labels, found.rows, text)


def _jump(member: Member, classes: Classes, usual_growth: float) -> Notice | None:
    before, after = np.zeros((2, len(classes.names)), np.int64)
    before[: len(member.released_counts)] = member.released_counts
    after[: len(member.counts)] = member.counts
    shifts, changes = np.abs(after / after.sum() - before / before.sum()), np.abs(after - before)
    has_grown = after.sum() >= _GROWTH * usual_growth * before.sum()
    if changes.sum() < _LEAST_ROWS or not (has_grown or shifts.max() >= _SHIFT):
        return None
    name = classes.names[most := int(changes.argmax())]
    shares = [f"{counts[most] / counts.sum():.0%}" for counts in (before, after)]
    mix = f", and {name} from {shares[0]} to {shares[1]} of them" if len({*shares}) > 1 else ""
    rows = f"{before.sum():,} to {after.sum():,} rows"
    text = f"{member.name} went from {rows} since the last release{mix}."
    return Notice("jump", [member.name], [name], int(changes.sum()), text)
