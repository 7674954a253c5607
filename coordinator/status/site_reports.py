"""The sites' scores, as the operator sees them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from coordinator.audit.sites import losses
from coordinator.audit.utility import LEAST_ROWS
from coordinator.store.folder import Store
from coordinator.store.records import Member, now
from coordinator.store.scores import HELD, LATEST, SiteCells, SiteScore
from coordinator.training.metrics import Predictions
from coordinator.wording import OLD_AGENT, abridged, counted
from protocol.model.manifest import Classes, Version
from protocol.wire.steps import Cell


class Figures(Struct, frozen=True):
    """In percent. None where there is no such row."""

    macro_f1: float
    detected: float | None  # of the attack rows, as an attack of any class
    false_alarms: float | None
    recalls: dict[str, float]


class SiteReport(Struct, frozen=True):
    name: str
    judged: datetime
    rows: int  # distinct and held back
    class_rows: dict[str, int]
    in_service: Figures
    candidate: Figures | None  # the held model, or the one that a removal led to
    losses: list[str]  # where the candidate is clearly worse
    corrected: Figures | None = None  # the model in service with the site's own correction


class EvaluationReport(Struct, frozen=True):
    model: str  # the version in service
    held_run: int | None
    basis: str  # which rows the figures rest on, or that nothing could judge
    sites: list[SiteReport]  # the worst first
    overall: SiteReport | None
    unjudged: dict[str, str]  # active devices, and why
    thin_classes: dict[str, int]  # with too few distinct rows to say much, at all sites together
    unjudged_classes: list[str] = []  # that some site holds

    def gaps(self) -> list[str]:
        """In words, of whom and of what these figures say nothing."""
        sites = [f"{name} ({why})" for name, why in self.unjudged.items()]
        told = {
            "Not judged at": abridged(sites, 5),
            "No site judged": abridged(self.unjudged_classes),
        }
        return [f"{opening} {names}." for opening, names in told.items() if names]


def evaluation(store: Store) -> EvaluationReport:
    with store.database.transaction():
        model, held, book = store.model, store.held, store.scores
        scores = book[HELD] if held else {}
        is_paired, classes = bool(scores), model.classes
        scored = _last_judged(store)
        scores = scores or book[LATEST] or _as_installed(book[scored])
        is_earlier = scored != model.version and not (is_paired or book[LATEST])
        active = [member for member in store.members.values() if member.state == "active"]
    cells = [cell for score in scores.values() for cell in score.cells]
    overall = None
    if scores:
        own = [score.corrected for score in scores.values()]
        corrected = [cell for each in own for cell in each] if all(own) else []
        pooled = SiteScore(min(score.judged for score in scores.values()), cells, corrected)
        overall = replace(_site("all sites", pooled, classes, is_paired), losses=[])
    by_class = {classes.names[i]: 0 for i in classes.live} | overall.class_rows if overall else {}
    return EvaluationReport(
        model=str(model.version),
        held_run=held.run if held else None,
        basis=_basis(store, overall, len(scores))
        + (
            f" They are of model {scored}, from before a pause or its end."
            if overall and is_earlier
            else ""
        ),
        sites=_sites(scores, classes, is_paired),
        overall=overall,
        unjudged={m.name: _why_not(m) for m in active if m.name not in scores},
        thin_classes={name: rows for name, rows in by_class.items() if rows < LEAST_ROWS},
        unjudged_classes=unjudged_classes(store, active, cells),
    )


def unjudged_classes(store: Store, members: list[Member], cells: list[Cell]) -> list[str]:
    held = {label for member in members for label, rows in enumerate(member.counts) if rows}
    return [store.model.classes.names[i] for i in sorted(held - {cell.label for cell in cells})]


def _last_judged(store: Store) -> Version:
    """A pause releases a model that no site has been asked about yet."""
    number = store.releases.next_number() - 1
    while store.releases[number].cause.endswith("a pause"):
        number -= 1
    return store.releases[number].entry.version


def at_release(store: Store, version: Version) -> list[SiteReport]:
    """With that model as the candidate, beside the one that was in service before it."""
    return _sites(store.scores[version], store.model.classes, is_paired=True)


def compared(scores: SiteCells, classes: Classes) -> list[SiteReport]:
    """From scores that are not stored."""
    fresh = {name: SiteScore(now(), cells) for name, cells in scores.items()}
    return _sites(fresh, classes, is_paired=True)


def _as_installed(scores: Mapping[str, SiteScore]) -> dict[str, SiteScore]:
    return {
        name: replace(score, cells=[replace(cell, before=cell.after) for cell in score.cells])
        for name, score in scores.items()
    }


def _sites(scores: Mapping[str, SiteScore], classes: Classes, is_paired: bool) -> list[SiteReport]:
    def errors(site: SiteReport) -> float:
        """The worse of the two figures that every table shows."""
        shown = site.candidate or site.in_service
        missed = 0 if shown.detected is None else 100 - shown.detected
        return max(missed, shown.false_alarms or 0)

    found = (_site(name, score, classes, is_paired) for name, score in scores.items())
    return sorted(found, key=lambda site: (not site.losses, -errors(site), site.name))


def _site(name: str, score: SiteScore, classes: Classes, is_paired: bool) -> SiteReport:
    before, after = Predictions.paired(score.cells, classes)
    rows = _class_rows(score.cells, classes)
    candidate, lost = (_figures(after), losses(score.cells, classes)) if is_paired else (None, [])
    own = _figures(Predictions.paired(score.corrected, classes)[1]) if score.corrected else None
    total = sum(rows.values())
    return SiteReport(name, score.judged, total, rows, _figures(before), candidate, lost, own)


def _class_rows(cells: Sequence[Cell], classes: Classes) -> dict[str, int]:
    rows = Counter[int]()
    for cell in cells:
        rows[cell.label] += cell.rows
    return {classes.names[label]: rows[label] for label in sorted(rows)}


def _figures(answers: Predictions) -> Figures:
    benign = answers.labels_in(answers.classes.benign)
    has_attacks = answers.classes.benign and not benign.all()
    return Figures(
        round(answers.macro_f1(), 2),
        round(answers.detected(), 2) if has_attacks else None,
        round(answers.false_alarms(), 2) if benign.any() else None,
        answers.recalls(),
    )


def _basis(store: Store, overall: SiteReport | None, sites: int) -> str:
    if overall is None:
        return f"No site has judged model {store.model.version}; `rescind evaluate` asks them."
    return (
        f"On {overall.rows:,} distinct held-back rows of {counted(sites, 'site')}, by "
        f"their own account, as of {overall.judged:%Y-%m-%d %H:%M} UTC."
    )


def _why_not(member: Member) -> str:
    if member.revoked:
        return "it is revoked"
    if member.paused:
        return "it is paused"
    if not any(member.counts):
        return "it has no rows"
    if member.needs_upgrade:
        return OLD_AGENT
    return member.hindrance or "it was away, or has no held-back row"
