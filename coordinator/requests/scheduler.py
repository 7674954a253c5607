"""Choose which waiting requests are served next, and together."""

from itertools import chain, islice

from coordinator.store.records import Request

MOST_TOGETHER = 100


def next_batch(waiting: list[Request], alone: set[int]) -> list[Request]:
    """The most urgent group, and those that the same method can serve along with it.

    Requests in `alone` failed as part of a batch. They go first, so that those which fail again
    can share the next method. Only requests about devices are merged.
    """
    first, *others = sorted(
        groups(waiting),
        key=lambda group: (not _urgent(group), group[0].number not in alone, group[0].number),
    )
    if not _may_merge(first, alone):
        return first
    alike = (group for group in others if _may_merge(group, alone) and _kind(group) == _kind(first))
    return list(chain(first, *islice(alike, MOST_TOGETHER - 1)))


def groups(requests: list[Request]) -> list[list[Request]]:
    """Requests that share a device go together: its ledger entry can only leave as a whole."""
    found: list[tuple[set[str], list[Request]]] = []
    for request in requests:
        names, group = set(request.subjects if request.asked.of_devices else ()), [request]
        for linked in [each for each in found if not names.isdisjoint(each[0])]:
            found.remove(linked)
            names, group = names | linked[0], linked[1] + group
        found.append((names, sorted(group, key=lambda each: each.number)))
    return [group for _, group in found]


def common_method(requests: list[Request]) -> str:
    """The first that all of them allow. Every plan ends with the same, exact one."""
    plans = [request.plan for request in requests]
    return next(name for name in plans[0] if all(name in plan for plan in plans))


def _urgent(group: list[Request]) -> bool:
    return any(request.asked.compromised for request in group)


def _may_merge(group: list[Request], alone: set[int]) -> bool:
    asked = (request.asked for request in group)
    return all(each.of_devices and not each.order and each.number not in alone for each in asked)


def _kind(group: list[Request]) -> tuple[str, bool]:
    return common_method(group), _urgent(group)
