"""Choose which waiting requests are served next, and together."""

from coordinator.state.records import Request

MOST_TOGETHER = 100


def next_batch(waiting: list[Request], alone: set[int]) -> list[Request]:
    """The most urgent request, and those that the same method can serve along with it.

    Requests in `alone` failed as part of a batch. Only those about devices are merged.
    """
    first, *others = sorted(waiting, key=lambda r: (not r.demand.compromised, r.number))
    batch, named = [first], set(first.subjects)
    if not first.demand.of_devices or first.number in alone:
        return batch
    for request in others:
        if not request.demand.of_devices:
            continue
        # A device's requests are served in their order.
        free = named.isdisjoint(request.subjects) and request.number not in alone
        named.update(request.subjects)
        if free and _kind(request) == _kind(first) and len(batch) < MOST_TOGETHER:
            batch.append(request)
    return batch


def _kind(request: Request) -> tuple[object, ...]:
    return request.plan[:1], request.demand.compromised
