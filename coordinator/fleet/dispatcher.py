"""The one way in which algorithms reach devices: ask them to run a step."""

import logging
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import msgspec

from coordinator.fleet.roster import Roster, keys_of
from coordinator.store.folder import Store
from coordinator.store.records import Member, Order
from protocol.crypto.keys import Signed
from protocol.errors import Rejected
from protocol.receipts.statement import Cost
from protocol.transport.link import Connected, Link
from protocol.wire.channel import Backoff, Channel, Gone, Received
from protocol.wire.envelope import EnvelopeCodec
from protocol.wire.messages import Echo, Hello, Join, Message, Missed, Poke, Refusal, Result, Task
from protocol.wire.steps import Step
from protocol.wire.topics import COORDINATOR, device_of

T = TypeVar("T")

_TICK = 0.1
_BUSY_PAUSE = 30.0
_LEAST_GRACE = 15.0
_MOST_PROBED, _PROBE_SECONDS = 3, 10.0

log = logging.getLogger("rescind.dispatch")


class Stopped(BaseException):
    """The coordinator is shutting down. Not an `Exception`, so that no method absorbs it."""


@dataclass
class Timeout:
    """How long devices may still keep others waiting, where the work can go on without them."""

    others_wait: Callable[[set[str]], bool]  # for these devices
    seconds: float = 20.0
    for_all: bool = False  # while nobody waits, a quorum does not end the wait for the others


@dataclass
class Poll(Generic[T]):
    """Tasks that are out, and the answers so far."""

    parse: Callable[[bytes], T]
    started: float
    waiting: dict[int, tuple[str, Task]] = field(default_factory=dict)
    answers: dict[str, T] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)


class Dispatcher:
    """Single-threaded: messages are handled whenever the work in hand calls `pump` or waits."""

    def __init__(
        self,
        store: Store,
        link: Link,
        on_withdrawal: Callable[[str, Signed], None],
        largest_reply: int,
    ) -> None:
        fleet = self._fleet = store.config.fleet
        codec = EnvelopeCodec(
            fleet.id, COORDINATOR, store.identity, lambda peer: keys_of(store, peer)
        )
        self.channel = Channel(link, fleet.topics, codec, max_message=largest_reply)
        self.roster = Roster(store, self.channel, on_withdrawal)
        self.should_stop: Callable[[], bool] = lambda: False
        self.device_steps = 0
        self.announced = store.model.version
        self.now = link.now
        self._store, self._recipe = store, store.config.recipe
        self._polls: list[Poll[Any]] = []
        self._next_upkeep, self._echoed = 0.0, 0

    def pump(self, timeout: float = 0.0) -> str | None:
        """Handle at most one message, and return its sender."""
        if self.should_stop():
            raise Stopped
        event = self.channel.receive(timeout)
        if isinstance(event, Connected):
            self.roster.call(self.reachable())
            self.roster.doubt(self.roster.online, is_asked=True)  # any will was missed meanwhile
        elif isinstance(event, Gone):
            self.roster.doubt([event.name])
        elif isinstance(event, Received):
            try:
                self._handle(*event)
            except Rejected as rejection:
                self.channel.drop(rejection)
        # Chasing devices whose answers wait in line already would only make the line longer.
        if self.now() >= self._next_upkeep + (_BUSY_PAUSE if event else 0):
            self._next_upkeep = self.now() + 2 * _TICK
            self.roster.upkeep()
            self.roster.follow_policies()
            self._follow_changes()
        return event.sender if isinstance(event, Received) else None

    def spent(self, since: Cost | None = None) -> Cost:
        since = since or Cost()
        return Cost(
            round(self.now() - since.seconds, 3),
            self.channel.bytes_moved - since.bytes,
            self.device_steps - since.device_steps,
        )

    def reachable(self) -> list[str]:
        """Devices that have keys, less removed ones that have nothing left to hear."""
        return [
            member.name
            for member in self._store.members.values()
            if member.keys and not member.revoked
            if member.state != "removed" or member.model or self._is_owed_receipt(member)
        ]

    def roll_call(self, names: list[str]) -> None:
        self.roster.call(names)
        self.await_current(names)
        self.roster.online -= set(names) - self.roster.current

    def probe(self) -> bool | None:
        """Whether the largest packets pass, both ways. None if nobody is there to ask."""
        if not (names := sorted(self.roster.online)[:_MOST_PROBED]):
            return None
        echo, deadline = Echo.large(1 + secrets.randbits(32)), self.now() + _PROBE_SECONDS
        for name in names:
            self.channel.send(name, echo)
        while self._echoed != echo.number and self.now() < deadline:
            self.pump(_TICK)
        return self._echoed == echo.number

    def announce(self, *, wait: bool) -> None:
        """Tell all devices that there is news, and wait for those that were present."""
        reachable, self.announced = self.reachable(), self._store.release.entry.version
        expected = [name for name in reachable if name in self.roster.current]
        self.roster.call(reachable)
        if wait:
            self.await_current(expected)

    def await_current(self, names: list[str]) -> None:
        """Wait for as long as more of them answer, or report that they hold the model."""
        missing, unheard = set(names) - self.roster.current, set(names)
        deadline = self.now() + self._recipe.roll_call_seconds
        while missing and self.now() <= deadline:
            if (sender := self.pump(_TICK)) not in missing:
                continue
            if sender in unheard or sender in self.roster.current:
                deadline = self.now() + self._recipe.roll_call_seconds
            unheard.discard(sender)
            missing -= {sender} & self.roster.current

    @contextmanager
    def asking(
        self,
        steps: Mapping[str, Step],
        parse: Callable[[bytes], T],
        seed: int,
        excluded: list[int],
        *,
        vital: bool = False,
        timeout: Timeout | None = None,
    ) -> Iterator[Poll[T]]:
        """Send the tasks, let the block work meanwhile, and then wait for the answers.

        `parse` checks a reply, and raises `Rejected` to drop it. With `vital`, no quorum will do.
        """
        poll, vital = Poll(parse, self.now()), vital or bool(timeout and timeout.for_all)
        version, orders = self._store.model.version, self._store.orders
        self._polls.append(poll)
        try:
            for place, (name, step) in enumerate(steps.items()):
                encoded = msgspec.Raw(msgspec.msgpack.encode(step))
                erased = self._latest_order(orders, name)
                task = Task(secrets.randbits(63), version, seed + place, encoded, excluded, erased)
                poll.waiting[task.id] = name, task
                self.channel.send(name, task)
            yield poll
            self._collect(poll, len(steps) * (1 if vital else self._recipe.quorum), timeout)
        finally:
            self._polls.remove(poll)
        self.device_steps += sum(getattr(steps[name], "steps", 0) for name in poll.answers)

    def _follow_changes(self) -> None:
        """Of the key and the broker, which another process may have made."""
        codec, config = self.channel.codec, self._store.config
        if config.fleet != self._fleet:
            self._fleet, codec.identity = config.fleet, self._store.identity
            self.roster.call(self.reachable())

    def _latest_order(self, orders: list[Order], name: str) -> str:
        """A folder may have been put back from a copy since the device was last heard."""
        covering = (order for order in reversed(orders) if order.covers(self._store.members[name]))
        return next((order.selector.id for order in covering), "")

    def _is_owed_receipt(self, member: Member) -> bool:
        requests = (self._store.requests[number] for number in member.requests)
        return any(not each.receipt or each.serial > member.receipt_serial for each in requests)

    def _collect(self, poll: Poll[T], quorum: float, timeout: Timeout | None) -> None:
        """Until all have answered, the stragglers' grace after a quorum ends, or the deadline."""
        deadline = poll.started + self._recipe.round_seconds
        poke, quorate = Backoff(self.now(), first=2, longest=8), False
        while poll.waiting and self.now() < deadline:
            since = self.now()
            self.pump(_TICK)
            if timeout and timeout.others_wait({name for name, _ in poll.waiting.values()}):
                timeout.seconds -= self.now() - since
                if timeout.seconds <= 0:
                    break
            if not quorate and len(poll.answers) >= quorum:
                quorate, taken = True, self.now() - poll.started
                deadline = min(deadline, self.now() + max(_LEAST_GRACE, 3 * taken))
            if poke.due(self.now()):
                self._poke(poll)
        late = [name for name, _ in poll.waiting.values()]
        poll.refusals.update(dict.fromkeys(late, "it did not answer in time"))
        self.roster.lose(late)

    def _poke(self, poll: Poll[T]) -> None:
        for task, (name, _) in list(poll.waiting.items()):
            if keys_of(self._store, name):
                self.channel.send(name, Poke(task))
            else:
                del poll.waiting[task]
                poll.refusals[name] = "it was revoked"

    def _handle(self, sender: str, message: Message) -> None:
        holds_ticket = sender != device_of(sender)
        match message:
            case Join() if holds_ticket:
                self.roster.admit(sender, message)
            case Hello() if not holds_ticket:
                self.roster.greet(sender, message)
            case Echo(is_answer=True) if not holds_ticket:
                self._echoed = message.number
            case Echo() if not holds_ticket:
                self.channel.send(sender, msgspec.structs.replace(message, is_answer=True))
            case Result() | Refusal() | Missed() if not holds_ticket:
                self._take_answer(sender, message)
            case _:
                raise Rejected("malformed", "not a message that this sender may send")

    def _take_answer(self, sender: str, answer: Result | Refusal | Missed) -> None:
        poll = next((poll for poll in self._polls if answer.task in poll.waiting), None)
        if poll is None or poll.waiting[answer.task][0] != sender:
            raise Rejected("stale", "no such task is open")
        if isinstance(answer, Missed):
            return self.channel.send(sender, poll.waiting[answer.task][1])
        del poll.waiting[answer.task]
        if isinstance(answer, Refusal):
            poll.refusals[sender] = f"it refused ({answer.reason})"
            log.warning(
                "%s refused a task: %s %r",
                sender,
                answer.reason,
                answer.detail,
                extra={"device": sender},
            )
            return self.roster.call([sender])
        self.roster.note_teaching(sender, answer.mark)
        try:
            poll.answers[sender] = poll.parse(bytes(answer.reply))
        except Rejected as rejection:
            poll.refusals[sender] = f"its reply was {rejection.reason}"
            raise
