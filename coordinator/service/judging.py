"""Put all that is known of a run's model to the gate, and remember who has objected."""

from coordinator.audit import gate, kept
from coordinator.audit import sites as site_scores
from coordinator.incidents.notices import relabelled
from coordinator.models import family_of
from coordinator.status import site_reports
from coordinator.store.folder import Store
from coordinator.store.own_rows import CHECKS
from coordinator.store.records import device_of_source
from coordinator.store.scores import SiteCells
from coordinator.training import release
from coordinator.training.metrics import Predictions
from coordinator.wording import abridged
from protocol.model.manifest import Classes, Model
from protocol.wire.steps import Cell


def rule_on(store: Store, model: Model, scores: SiteCells) -> gate.Ruling:
    classes = model.classes.masking(store.excluded_classes())
    is_first = not any(map(device_of_source, store.ledger.lineage))
    checks = kept.compare(store.own_rows[CHECKS], store.model, model)
    restores = checks.after > checks.before or any(
        _regains(store, name, cells, classes) for name, cells in scores.items()
    )
    ruling = gate.rule(
        release.validation_predictions(store, store.model, classes),
        release.validation_predictions(store, model, classes),
        scores,
        is_blank=family_of(store.network).is_blank(store.ledger, store.model),
        is_first=is_first,
        restores=restores,
    )
    doubts = [checks.in_words()] if checks.lost else []
    if not is_first and (sites := relabelled(store, scores)):
        moved = [n for n in sites if not (restores and _turns_to_alerts(scores[n], classes))]
        why = "gave much of its traffic other classes, and the model would follow"
        doubts += [f"{abridged(moved)} {why}."] if moved else []
    if silent := [
        f"{n} ({why})" for n, why in standing_objections(store).items() if n not in scores
    ]:
        doubts.append(f"It was not judged at {abridged(silent, 5)}, which objected to the last.")
    note = " ".join(filter(None, [*doubts, ruling.note]))
    return gate.Ruling("held" if doubts and ruling.outcome == "released" else ruling.outcome, note)


def standing_objections(store: Store) -> dict[str, str]:
    """Stopping a site must be no way round it. Pausing or revoking it is the operator's choice."""
    members = ((store.members[name], why) for name, why in store.objections.items())
    return {
        m.name: why for m, why in members if m.state == "active" and not (m.paused or m.revoked)
    }


def note_objections(store: Store, scores: SiteCells) -> None:
    """To a model that is not released."""
    found = {name: site_scores.losses(cells, store.model.classes) for name, cells in scores.items()}
    stand = store.objections | {name: "; ".join(losses) for name, losses in found.items()}
    store.objections = {name: why for name, why in stand.items() if why}


def not_judged(store: Store, scores: SiteCells) -> str:
    """The sites with rows, and the classes, of which the gate has heard nothing."""
    holders = [m for m in store.members.values() if m.state == "active" and any(m.counts)]
    sites = [m.name for m in holders if m.name not in scores and not (m.paused or m.revoked)]
    classes = site_reports.unjudged_classes(store, holders, [c for s in scores.values() for c in s])
    told = [f"Not judged at {abridged(sites, 5)}."] if sites else []
    return " ".join(told + ([f"No site judged {abridged(classes, 5)}."] if classes else []))


def _regains(store: Store, site: str, cells: list[Cell], classes: Classes) -> bool:
    if not _turns_to_alerts(cells, classes):  # as seldom, which spares a search
        return False
    earlier = (Predictions.paired(each.cells, classes)[1] for each in store.scores.of_site(site))
    return site_scores.regains(cells, classes, max((e.detected() for e in earlier), default=0))


def _turns_to_alerts(cells: list[Cell], classes: Classes) -> bool:
    return site_scores.regains(cells, classes, best_so_far=100)
