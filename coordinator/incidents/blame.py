"""Rank those who taught the model in service by their share of some wrong answers."""

from collections import Counter
from dataclasses import replace
from typing import Literal

import numpy as np
from msgspec import Struct

from coordinator.models import family_of
from coordinator.models.family import Attribution, Mistakes
from coordinator.store.folder import Store
from coordinator.store.ledger import HOUSE
from coordinator.store.records import device_of_source
from coordinator.wording import counted
from edge_sdk.common.learning.inference import decide, probabilities
from edge_sdk.common.readers.labels import class_index
from edge_sdk.common.readers.sources import Source, read
from edge_sdk.common.readers.tables.table import fold
from protocol.arrays import Ints, Mask
from protocol.errors import InvalidInput, WrongState
from protocol.model.encoder import Flows, Schema
from protocol.model.manifest import Model

OWN_ROWS = "(coordinator)"  # no device can have this name

Conclusion = Literal[
    "suspect", "contradiction", "taught", "ranked", "unnamed", "untaught", "right", "alerts"
]
MOST_FLOWS = 10_000
_RIGHT: tuple[Conclusion, str] = "right", "The model gets all of these flows right."
_ALERTS: tuple[Conclusion, str] = (
    "alerts",
    "Nothing says that the model is wrong about these. If they are false alarms, name their class.",
)


class Share(Struct, frozen=True):
    name: str
    share: float  # of all that speaks for the wrong answers; negative if it speaks against them
    suspect: bool
    holds_as: str = ""  # in a contradiction, the class that it gives such flows


class Answered(Struct, frozen=True):
    flows: int
    answer: str  # the model's
    should_be: str
    is_assumed: bool  # since neither the caller nor a label said

    def in_words(self) -> str:
        told = f"The model calls {counted(self.flows, 'flow')} {self.answer}"
        if self.answer == self.should_be:
            return f"{told}, which is {'not questioned' if self.is_assumed else 'right'}."
        basis = "The class that was assumed is" if self.is_assumed else "The true class is"
        return f"{told}. {basis} {self.should_be}."


class BlameReport(Struct, frozen=True):
    model: str
    flows: int  # that it got wrong
    already_right: int
    finding: Conclusion
    summary: str
    devices: list[Share]  # the most to blame first
    answers: list[Answered] = []


def blame(store: Store, flows: Flows, should_be: str | None, compute: str) -> BlameReport:
    with store.database.snapshot():
        model, members = store.model, store.members.values()
        given, right, is_assumed = _judged(model, flows, should_be)
        if not any(map(device_of_source, store.ledger.lineage)):
            raise WrongState(
                "no device has taught this model yet, so none is to blame; train first"
            )
        wrong, classes = given != right, model.classes.names
        counts = str(model.version), int(wrong.sum()), int((~wrong).sum())
        kinds = Counter(zip(given.tolist(), right.tolist(), is_assumed.tolist(), strict=True))
        answers = [Answered(n, classes[a], classes[b], c) for (a, b, c), n in kinds.most_common()]
        if not wrong.any():
            return BlameReport(*counts, *_ALERTS if is_assumed.any() else _RIGHT, [], answers)
        paused = {member.pseudonym for member in members if member.paused}
        mistakes = Mistakes(model, flows[wrong], given[wrong], right[wrong])
        found = family_of(store.network).attribute(store.ledger, mistakes, paused, compute)
    if is_guess := bool(is_assumed[wrong].any()):  # they may be as harmless as the model says
        found = replace(found, suspects=found.suspects and [])
    main = next(each for each in answers if each.answer != each.should_be)
    sides = dict(zip(found.contradiction or (), (main.answer, main.should_be), strict=False))
    names = {member.pseudonym: member.name for member in members} | {HOUSE: OWN_ROWS}
    whole = sum(lead for lead in found.leads.values() if lead > 0) or 1.0
    shares = [
        Share(names[o], round(lead / whole, 4), o in (found.suspects or []), sides.get(o, ""))
        for o, lead in sorted(found.leads.items(), key=lambda pair: -pair[1])
    ]
    return BlameReport(*counts, *_finding(found, shares, is_guess), shares, answers)


def find_mistakes(model: Model, flows: Flows, should_be: str | None) -> Mistakes:
    given, right, _ = _judged(model, flows, should_be)
    return Mistakes(model, flows[given != right], given[given != right], right[given != right])


def _judged(model: Model, flows: Flows, should_be: str | None) -> tuple[Ints, Ints, Mask]:
    """The model's answers, the right ones, and which of those are assumed.

    Unless told, a flow that passed is taken for the likeliest attack, and an alert for true.
    """
    classes, chances = model.classes, probabilities(model, flows)
    given = decide(chances, classes, model.description.threshold)
    if should_be is not None:
        if (index := class_index(classes, should_be)) in classes.masked:
            raise WrongState(f"{classes.names[index]} is forgotten, so the model never names it")
        return given, np.full_like(given, index), np.zeros(len(given), bool)
    is_alert = np.isin(given, classes.benign, invert=True) & bool(classes.benign)
    chances[np.arange(len(given)), given] = chances[:, [*classes.masked, *classes.benign]] = -1
    known = {fold(classes.names[index]): index for index in classes.live}
    labels = np.array([known.get(fold(label), -1) for label in flows.labels])
    assumed = np.where(is_alert, given, chances.argmax(axis=1))
    return given, np.where(labels < 0, assumed, labels), labels < 0


def _finding(found: Attribution, shares: list[Share], is_guess: bool) -> tuple[Conclusion, str]:
    sides = [f"{each.name} holds such flows as {each.holds_as}" for each in shares if each.holds_as]
    opposed = ", and ".join(sides)
    if suspects := [each.name for each in shares if each.suspect]:
        return "suspect", (
            f"Suspect: {', '.join(suspects)}. It holds flows like these under the wrong class and "
            "not under the right one."
            + (f" Sites contradict each other: {opposed}." if sides else "")
        )
    if sides:
        return "contradiction", (
            f"Sites contradict each other: {opposed}. The counts cannot tell who is right, so try "
            "the model without each."
        )
    if not found.is_taught:
        return "untaught", "Nobody taught this answer: no site holds such traffic under that class."
    if found.suspects is None:
        return "ranked", "A network's ledger can only rank, and somebody always comes first."
    if is_guess:
        return "unnamed", (
            "These flows may be as harmless as the model says, so nobody is called a suspect. If "
            "they are attacks, name their class."
        )
    return "taught", (
        "Nobody stands out: those who taught this answer hold such flows under both classes, or "
        "many sites agree on it. That acquits nobody, so try the model without the first."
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


def ranked(report: BlameReport, most: int) -> list[Share]:
    """The first few, and both sides of a contradiction."""
    if report.finding == "untaught":
        return []
    return [each for place, each in enumerate(report.devices) if place < most or each.holds_as]
