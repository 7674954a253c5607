"""Delete what the coordinator still holds of removed data, beyond its ledger entry."""

import re

from coordinator.audit.decision import Decision
from coordinator.fleet.dispatcher import Dispatcher
from coordinator.models import family_of
from coordinator.store.folder import Store
from coordinator.store.own_rows import ALL_PARTS
from coordinator.store.records import Request
from coordinator.training.environment import Environment

_MOST_REBUILT_AT_ONCE = 2**27  # bytes
_PURGED_FIGURES = "it was clearly worse there"
_PURGED = "The note was deleted with the data that it was about."


def purge(store: Store, request: Request, decision: Decision) -> None:
    if store.site_thresholds is not None:
        served = store.model
        store.site_thresholds = {served.scoring_digest: served.description.threshold}
    _purge_notes(store, [] if request.asked.scope == "own" else request.subjects)
    if request.asked.of_devices:
        _purge_devices(store, request, decision)
    elif (label := store.label_of(request)) is not None:
        _purge_class(store, label)


def purge_copies(
    store: Store, dispatcher: Dispatcher, env: Environment, requests: list[Request]
) -> None:
    """After the commit: the model's file, the write-ahead log, and what is held in memory."""
    store.write_files()
    is_later = all(rebuilds_later(store, request) for request in requests)
    store.database.scrub(rebuild=not is_later)
    store.owes_rebuilding = is_later
    dispatcher.channel.forget_transfers()
    if any(request.asked.order or not request.asked.of_devices for request in requests):
        env.cache.clear()


def rebuilds_later(store: Store, request: Request) -> bool:
    """A large fleet's file takes far longer to rebuild than a device takes to leave a forest."""
    is_quick = request.asked.scope == "device" and family_of(store.network).removes_at_once
    return is_quick and store.database.size > _MOST_REBUILT_AT_ONCE


def _purge_notes(store: Store, names: list[str]) -> None:
    """The gate's note on a run gives figures of sites and classes."""
    mention = re.compile("|".join(rf"(?<![\w-]){re.escape(name)}(?![\w-])" for name in names))
    for run in store.runs.values() if names else []:
        if mention.search(run.note):
            model = re.match(r"model [\d.]*\d", run.note)
            run.note = f"{model[0]}. {_PURGED}" if model else _PURGED
            store.runs[run.number] = run


def _purge_devices(store: Store, request: Request, decision: Decision) -> None:
    store.notices = [each for each in store.notices if set(each.sites).isdisjoint(request.subjects)]
    revealed = [test.canary for test in decision.canaries]
    for name in request.subjects:
        store.scores.forget_site(name)
        del store.alerts[name]
        if name in store.objections:  # its figures go, and that it objected stays
            store.objections |= {name: _PURGED_FIGURES}
        with store.members.edit(name) as member:
            member.canaries = [canary for canary in member.canaries if canary not in revealed]
            if request.asked.scope == "device":
                member.state, member.counts, member.canaries = "removed", [], []
                store.left_out -= {name}
                member.vitals = None
                with store.editing_policies() as policies:
                    policies.forget_device(name)
            member.peak_z, member.released_counts, member.offered = 0.0, [], []


def _purge_class(store: Store, index: int) -> None:
    store.scores.forget_all()
    store.objections = dict.fromkeys(store.objections, _PURGED_FIGURES)
    store.alerts.forget_class(store.model.classes.names[index])
    store.notices = []
    store.origins.delete_label(index)
    for part in ALL_PARTS:
        store.own_rows[part] = store.own_rows[part].without([index])
    for member in store.members.values():
        for counts in (member.counts, member.released_counts, member.offered):
            if any(counts[index : index + 1]):
                counts[index] = 0
                store.members[member.name] = member
