"""Rank those who taught the model in service by their share of some wrong answers."""

from typing import Literal

import numpy as np
from msgspec import Struct

from coordinator.models import family_of
from coordinator.models.family import Attribution, Mistakes
from coordinator.store.folder import Store
from coordinator.store.ledger import HOUSE
from coordinator.store.records import device_of_source
from edge_sdk.common.learning.inference import decide, probabilities
from edge_sdk.common.readers.labels import class_index
from edge_sdk.common.readers.sources import Source, read
from edge_sdk.common.readers.tables.table import fold
from protocol.errors import InvalidInput, WrongState
from protocol.model.encoder import Flows, Schema
from protocol.model.manifest import Model

OWN_ROWS = "(coordinator)"  # no device can have this name

Conclusion = Literal["suspect", "taught", "ranked", "untaught", "right"]
MOST_FLOWS = 10_000


class Share(Struct, frozen=True):
    name: str
    share: float  # of all that speaks for the wrong answers; negative if it speaks against them
    suspect: bool


class BlameReport(Struct, frozen=True):
    model: str
    flows: int  # that it got wrong
    already_right: int
    finding: Conclusion
    summary: str
    devices: list[Share]  # the most to blame first


def blame(store: Store, flows: Flows, should_be: str | None, compute: str) -> BlameReport:
    with store.database.snapshot():
        model, members = store.model, store.members.values()
        mistakes = find_mistakes(model, flows, should_be)
        if not any(map(device_of_source, store.ledger.lineage)):
            raise WrongState(
                "no device has taught this model yet, so none is to blame; train first"
            )
        counts = str(model.version), len(mistakes.flows), len(flows) - len(mistakes.flows)
        if not len(mistakes.flows):
            return BlameReport(*counts, "right", "The model gets all of these flows right.", [])
        paused = {member.pseudonym for member in members if member.paused}
        found = family_of(store.network).attribute(store.ledger, mistakes, paused, compute)
    names = {member.pseudonym: member.name for member in members} | {HOUSE: OWN_ROWS}
    whole = sum(lead for lead in found.leads.values() if lead > 0) or 1.0
    shares = [
        Share(names[owner], round(lead / whole, 4), owner in (found.suspects or []))
        for owner, lead in sorted(found.leads.items(), key=lambda pair: -pair[1])
    ]
    return BlameReport(*counts, *_finding(found, shares), shares)


def find_mistakes(model: Model, flows: Flows, should_be: str | None) -> Mistakes:
    """Without `should_be` or a label, a flow belongs on the other side: attack or benign."""
    classes, chances = model.classes, probabilities(model, flows)
    given = decide(chances, classes, model.description.threshold)
    is_benign = np.isin(np.arange(len(classes.names)), classes.benign)
    rivals = is_benign != is_benign[given, None] if classes.benign else np.ones_like(chances, bool)
    rivals[np.arange(len(given)), given] = rivals[:, classes.masked] = False
    right = np.where(rivals, chances, -1).argmax(axis=1)
    if should_be is None:
        known = {fold(classes.names[index]): index for index in classes.live}
        right = np.array([known.get(fold(a), b) for a, b in zip(flows.labels, right, strict=True)])
    elif (index := class_index(classes, should_be)) in classes.masked:
        raise WrongState(f"{classes.names[index]} is forgotten, so the model never names it")
    else:
        right[:] = index
    wrong = given != right
    return Mistakes(model, flows[wrong], given[wrong], right[wrong])


def _finding(found: Attribution, shares: list[Share]) -> tuple[Conclusion, str]:
    if suspects := [each.name for each in shares if each.suspect]:
        return "suspect", (
            f"Suspect: {', '.join(suspects)}. It holds flows like these under the wrong class and "
            "not under the right one, and this is no border between two sites' traffic."
        )
    if not found.is_taught:
        return "untaught", "Nobody taught this answer: no site holds such traffic under that class."
    if found.suspects is None:
        return "ranked", "A network's ledger can only rank, and somebody always comes first."
    return (
        "taught",
        "Nobody is a suspect: the answer looks like an honest mistake on known traffic.",
    )


def read_sample(source: Source, schema: Schema) -> tuple[Flows, list[int]]:
    """With their lines."""
    parts, lines = [], list[int]()
    for batch in read(source, schema):
        parts.append(batch.flows)
        if len(lines := lines + batch.lines) > MOST_FLOWS:
            raise InvalidInput(f"give at most {MOST_FLOWS:,} flows; a handful will do")
    if not lines:
        raise InvalidInput("there is no flow in it; give some that the model got wrong")
    return Flows.concatenate(parts), lines
