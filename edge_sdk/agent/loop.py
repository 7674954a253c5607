"""The device's side of the protocol: report its state, take models, answer tasks."""

import logging
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from edge_sdk.agent.budget import Budget
from edge_sdk.agent.health import HealthNews
from edge_sdk.agent.moving import Connect, Mover
from edge_sdk.agent.wiping import Wiper
from edge_sdk.agent.worker import Refuse, Worker, is_recount
from edge_sdk.common.learning.runtime import close_runtimes
from edge_sdk.common.storage.layout import receipt_path
from edge_sdk.store import limiting, sample, witness
from edge_sdk.store.alert_counts import AlertNews
from edge_sdk.store.folder import HOUR, Contact, DeviceStore
from edge_sdk.store.withdrawing import withdraw_aged
from protocol.crypto.certificates import serial_of
from protocol.crypto.keys import Handover, Identity
from protocol.errors import Rejected, StorageFault, VerificationError
from protocol.model.manifest import Model
from protocol.origins import EARLIEST, Clock
from protocol.receipts import receipt
from protocol.release import RELEASE
from protocol.transport.link import Connected, Link
from protocol.wire import messages
from protocol.wire.channel import Backoff, Channel, Received
from protocol.wire.envelope import EnvelopeCodec
from protocol.wire.steps import Tallied, Update
from protocol.wire.ticket import Fleet
from protocol.wire.topics import COORDINATOR

_RESEND_PAUSE = 2.0  # pokes that queued up during a long step need no answer
_AGEING_PAUSE = 3600.0

log = logging.getLogger("rescind.agent")


def channel_to(
    fleet: Fleet,
    link: Link,
    name: str,
    identity: Identity,
    on_handover: Callable[[list[Handover]], None] = lambda handovers: None,
) -> Channel:
    directory = {COORDINATOR: fleet.present_keys}

    def follow(handovers: list[Handover]) -> None:
        on_handover(handovers)
        directory[COORDINATOR] = handovers[-1].keys

    return Channel(
        link, fleet.topics, EnvelopeCodec(fleet.id, name, identity, directory.get, follow)
    )


def hello_retries(now: float) -> Backoff:
    """Slow, since repeats from a whole fleet would bury a coordinator that is merely busy."""
    return Backoff(now, first=8, longest=60)


class Agent:
    """With `connect`, it may close `link` and go on with another, which is then its channel's."""

    def __init__(
        self,
        store: DeviceStore,
        link: Link,
        worker: Worker | None = None,
        connect: Connect | None = None,
    ) -> None:
        self.on_model: Callable[[Model], None] = lambda model: None
        self.on_receipt: Callable[[Path], None] = lambda path: None
        self.channel = channel_to(
            store.fleet, link, store.profile.name, store.identity, self._follow_key
        )
        self._mover, self._alerts = Mover(store, self.channel, connect), AlertNews(store)
        self._store, self._worker, self._now = store, worker or Worker(store), link.now
        self._announced = store.state.revision
        self._retry: Backoff | None = None
        self._answer: messages.Result | messages.Refusal | None = None
        self._answered_at = 0.0
        self._name = f"{socket.gethostname()[:64]}/{secrets.token_hex(3)}"
        self._budget, self._wiper = Budget(store), Wiper(store)
        self._health, self._echo, self.is_probe = HealthNews(store), store.state.echo, False
        self._aged = 0, 0.0  # the limit and the hour at the last look
        self._storage_fault = self._told_hindrance = ""
        self._next_hello = self._now() + messages.CHECK_IN_SECONDS

    @property
    def acknowledged(self) -> bool:
        """Whether the coordinator knows the device as it is now."""
        return self._retry is None and self._announced == self._store.state.revision

    def step(self, timeout: float = 0.0) -> None:
        event = None
        try:
            event = self.channel.receive(timeout)
            if isinstance(event, Received):
                self._handle(event.message)
            self._budget.count(self.channel.bytes_moved)
            self._mover.step()
        except Rejected as rejection:
            self.channel.drop(rejection)
        except StorageFault as fault:  # whatever was lost by it is sent again
            if not self._storage_fault:
                log.error("%s", fault)
            self._storage_fault = "it cannot write to its disk"
        revision = (state := self._store.state).revision
        if self._echo != state.echo:
            self._echo = state.echo
            self.channel.send(COORDINATOR, messages.Echo.large(state.echo))
        if (
            self._alerts.look(revision, self._now())
            or isinstance(event, Connected)
            or self._health.look(self._now())
            or self._announced != revision
            or self._told_hindrance != self._hindrance()
            or self._now() > self._next_hello
        ):
            self.announce()
        elif self._retry and self._retry.due(self._now()):
            self._hello()

    def announce(self) -> None:
        self._retry = hello_retries(self._now())
        self._hello()

    def _handle(self, message: messages.Message) -> None:
        match message:
            case messages.Ping():
                self._hello()
            case messages.Echo(is_answer=True):
                self._store.echoes["echo"] = message.number
            case messages.Echo():
                self.channel.send(COORDINATOR, replace(message, is_answer=True))
            case messages.Standing():
                self._take_standing(message)
            case messages.Deploy():
                self._install(message)
            case messages.Task():
                self._perform(message)
            case messages.Poke() if self._answer is None or self._answer.task != message.task:
                self.channel.send(COORDINATOR, messages.Missed(message.task))
            case messages.Poke() if self.channel.link.is_sending:
                pass  # on a slow link, the answer is still on its way
            case messages.Poke() if (
                self._answer and self._now() - self._answered_at > _RESEND_PAUSE
            ):
                self._send_answer(self._answer)

    def _follow_key(self, handovers: list[Handover]) -> None:
        with self._store.change():
            self._store.fleet = replace(self._store.fleet, handovers=handovers)
        log.info("the coordinator has handed over to a new key")

    def _hindrance(self) -> str:
        return self._storage_fault or (
            "it has used its bytes for today" if self._budget.spent else ""
        )

    def _hello(self) -> None:
        store = self._store
        if self._storage_fault:
            with suppress(StorageFault):
                self._budget.save()
                self._storage_fault = ""
        with store.database.transaction():
            state, model = store.state, store.model()
            classes = len(model.classes.names) if model else 0
            hello = messages.Hello(
                revision=state.revision,
                counts=store.rows.counts(classes, training_only=True),
                model=model.version if model else None,
                parts=list(model.parts | self._worker.judged_parts) if model else [],
                withdrawals=[
                    pending.withdrawal.sign(store.identity, store.profile.fleet.id)
                    for pending in store.open_withdrawals()
                ],
                receipt=state.receipt_serial,
                certificate=serial_of(store.access().certificate),
                agent=self._name,
                release=RELEASE,
                hindrance=self._hindrance(),
                wipe=self._wiper.statement(model.version if model else None),
                speaks=messages.PROTOCOL,
                knows=store.rows.origins.known(),
                handovers=len(store.fleet.handovers),
                broker=self._mover.broker,
                tls_key=self._mover.tls_key,
                move_failure=self._mover.failure,
                alerts=self._alerts.untold,
                marks=sorted({state.mark, *state.taught} - {b""}),
                sampled=sample.state(store).admissions,
                health=self._health.tell(),
                compliance=limiting.compliance(store),
                is_probe=self.is_probe,
                witnessed=witness.witnessed(store),
            )
        self._announced, self._told_hindrance = state.revision, hello.hindrance
        # Each device has a pace of its own, so that a fleet does not check in all at once.
        self._next_hello = (
            self._now() + messages.CHECK_IN_SECONDS - store.identity.public.signing[0]
        )
        self.channel.send(COORDINATOR, hello)

    def _take_standing(self, standing: messages.Standing) -> None:
        store = self._store
        if standing.revision < store.state.revision:
            raise Rejected("stale", "an answer to an earlier hello")
        if standing.revision > store.state.revision:  # this folder was restored from a copy
            with store.change() as state:
                state.revision = max(state.revision, standing.revision)
        if standing.certificate:
            store.take_certificate(standing.certificate)
        self._wiper.acknowledge(standing.noted)
        if standing.removed:
            close_runtimes()  # the wipe needs their memory
            if self._wiper.wipe_all():
                self._forget_work()
                log.info("removed from the fleet; rows and model are wiped")
        self._note_contact(standing)
        clock = Clock(standing.time * 10**6, max(0, int(time.time()) - standing.time) * 10**6)
        if standing.orders is not None and (model := store.model()):
            limiting.obey(store, standing.orders, lambda: model)
        self._withdraw_aged(clock)
        if self._wiper.erase(standing.erase, clock):
            self._forget_work()
        for outcome in standing.outcomes:
            self._take_outcome(outcome)
        # A device that awaits a receipt keeps asking, in case the news of it is lost.
        states = [pending.state for pending in store.open_withdrawals()]
        states += [outcome.state for outcome in standing.outcomes if standing.removed]
        if all(state in ("deployed", "failed") for state in states):
            self._retry = None
        self._alerts.acknowledge()
        self._mover.hear(standing.move)
        if standing.proof:
            witness.see(store, standing.proof)

    def _withdraw_aged(self, clock: Clock) -> None:
        days = self._store.limits.keep_days
        if days and self._aged != (look := (days, self._now() // _AGEING_PAUSE)):
            withdraw_aged(self._store, clock)
            self._aged = look

    def _note_contact(self, standing: messages.Standing) -> None:
        ahead = round((time.time() - standing.time) / 60)
        contact = Contact(standing.revision, ahead, standing.release, standing.time // HOUR)
        if contact != self._store.contacts.get("contact"):
            self._store.contacts["contact"] = contact
        if standing.time * 10**6 >= EARLIEST:
            self._store.rows.arrivals.date(standing.time)

    def _take_outcome(self, outcome: messages.Outcome) -> None:
        store, path = self._store, receipt_path(self._store.folder, outcome.request)
        pending = store.withdrawals.get(outcome.withdrawal)
        awaited = pending is not None and pending.state != "deployed"
        is_news = bool(outcome.receipt) and (
            awaited
            or outcome.serial > store.state.receipt_serial
            or not (path.exists() and path.read_bytes() == outcome.receipt)
        )
        if is_news:
            try:
                witness.hold_to(store, receipt.verify(outcome.receipt, store.key))
            except VerificationError as error:
                raise Rejected("bad signature", str(error)) from error
        if awaited and (outcome.wipe or is_news) and self._wiper.wipe_withdrawn(outcome.withdrawal):
            self._worker.drop_caches()
        if is_news:
            store.keep_receipt(outcome.request, outcome.receipt)
            self._wiper.restate()  # for a coordinator that was restored since it noted the last
        with store.database.transaction():
            if awaited:
                with store.withdrawals.edit(outcome.withdrawal) as pending:
                    pending.request, pending.state = outcome.request, outcome.state
                    pending.note = outcome.note
            if is_news:
                with store.change() as state:
                    state.receipt_serial = max(state.receipt_serial, outcome.serial)
        if is_news:
            self.on_receipt(path)

    def _install(self, deploy: messages.Deploy) -> None:
        if deploy.proof:
            witness.see(self._store, deploy.proof)
        current = self._store.model()
        held = (current.parts | self._worker.judged_parts).values() if current else ()
        model = Model.assemble(deploy.manifest, [*held, *deploy.parts], self._store.key)
        if self._store.state.removed or (current and model.version <= current.version):
            raise Rejected("stale", "not a newer model")
        _ = model.weights, model.encoder  # rejects unusable parts, before they are in service
        witness.require_logged(self._store, model)
        self._store.install(model)
        self._storage_fault = ""
        self._forget_work()
        log.info("installed model %s", model.version, extra={"model": str(model.version)})
        self.on_model(model)

    def _forget_work(self) -> None:
        self._worker.drop_caches()
        self.channel.forget_transfers()
        self._answer = None

    def _perform(self, task: messages.Task) -> None:
        if self._answer and self._answer.task == task.id:
            raise Rejected("replayed", "the task was answered")
        try:
            if self._budget.spent and not (self._store.open_withdrawals() or is_recount(task)):
                raise Refuse("hindered", self._hindrance())
            reply, mark = self._reply_to(task)
        except Refuse as refusal:
            self._send_answer(messages.Refusal(task.id, refusal.reason, str(refusal)[:500]))
        except Exception as error:  # no task may take the agent down
            log.exception("a task failed")
            self._send_answer(messages.Refusal(task.id, "failed", type(error).__name__))
        else:
            self._send_answer(messages.Result(task.id, msgspec.Raw(reply), mark))

    def _reply_to(self, task: messages.Task) -> tuple[bytes, bytes]:
        reply = self._worker.perform(task)
        mark = self._store.teach() if isinstance(reply, Update | Tallied) else b""
        return msgspec.msgpack.encode(reply), mark

    def _send_answer(self, answer: messages.Result | messages.Refusal) -> None:
        self._answer, self._answered_at = answer, self._now()
        self.channel.send(COORDINATOR, answer)
