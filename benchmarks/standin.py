"""A device without rows, of which one machine can hold thousands. Its training is random noise.

`python -m benchmarks.standin PARAMETERS TICKET...` gives each a connection, and has those withdraw
whose names arrive on standard input.
"""

import secrets
import sys
import threading
from pathlib import Path

import msgspec
import numpy as np

from edge_sdk.agent.loop import channel_to, hello_retries
from protocol.crypto import certificates
from protocol.crypto.keys import Identity
from protocol.model.manifest import MANIFEST_CONTEXT, Description, Manifest
from protocol.model.tensors import Tensor
from protocol.parsing import from_json
from protocol.receipts.withdrawal import Wipe, Withdrawal, acknowledgement
from protocol.transport.link import Connected, Link
from protocol.transport.mqtt import MqttLink
from protocol.wire import messages
from protocol.wire.channel import Backoff, Received
from protocol.wire.steps import Cell, Evaluate, Scores, Step, Train, Update
from protocol.wire.ticket import Ticket
from protocol.wire.topics import COORDINATOR, ticket_holder

_ROWS_OF_A_CLASS = 20
_NOISE = 1e-4
_STEPS = msgspec.msgpack.Decoder(Step)


class StandIn:
    def __init__(self, ticket: Ticket, link: Link, parameters: int) -> None:
        self._parameters = parameters
        self._ticket, self._link, self._identity = ticket, link, Identity.generate()
        tls_key = ticket.access.key and certificates.public_half(ticket.access.key)
        self._state: messages.Join | messages.Hello = messages.Join(self._identity.public, tls_key)
        holder = ticket_holder(ticket.device)
        self._channel = channel_to(ticket.fleet, link, holder, Identity(ticket.token))
        self._retry: Backoff | None = None
        self.wants_to_leave = False

    def step(self, timeout: float = 0.0) -> None:
        event = self._channel.receive(timeout)
        if isinstance(event, Received):
            self._handle(event.message)
        if self.wants_to_leave:
            asked = Withdrawal(secrets.token_hex(16), "device", 0)
            self.wants_to_leave = False
            self._change(withdrawals=[asked.sign(self._identity, self._ticket.fleet.id)])
        elif isinstance(event, Connected):
            self._announce()
        elif self._retry and self._retry.due(self._link.now()):
            self._channel.send(COORDINATOR, self._state)

    def _handle(self, message: messages.Message) -> None:
        fleet, state = self._ticket.fleet, self._state
        match message, state:
            case messages.Admission(refusal=""), messages.Join():
                self._channel = channel_to(fleet, self._link, self._ticket.device, self._identity)
                serial = certificates.serial_of(message.certificate)
                self._state = messages.Hello(0, [], certificate=serial, speaks=messages.PROTOCOL)
                self._announce()
            case messages.Ping(), messages.Hello():
                self._channel.send(COORDINATOR, state)
            case messages.Standing(), messages.Hello() if message.revision == state.revision:
                self._take_standing(message, state)
            case messages.Deploy(), messages.Hello():
                self._install(message, state)
            case messages.Task(), messages.Hello():
                self._channel.send(COORDINATOR, self._answer(message, state))
            case messages.Poke(), messages.Hello():
                self._channel.send(COORDINATOR, messages.Missed(message.task))

    def _answer(self, task: messages.Task, state: messages.Hello) -> messages.Message:
        reply: Update | Scores
        match _STEPS.decode(task.step):
            case Train(weights=weights):
                noise = np.random.default_rng(task.seed).normal(0, _NOISE, self._parameters)
                reply = Update(Tensor.encode(noise.astype(np.float32), weights.codec))
            case Evaluate():  # it finds that both models name all its rows rightly
                reply = Scores([Cell(c, c, c, rows) for c, rows in enumerate(state.counts)])
            case _:
                return messages.Refusal(task.id, "no rows")
        return messages.Result(task.id, msgspec.Raw(msgspec.msgpack.encode(reply)))

    def _take_standing(self, standing: messages.Standing, state: messages.Hello) -> None:
        if state.wipe and standing.noted == acknowledgement(state.wipe):
            self._state = state = msgspec.structs.replace(state, wipe=None)
        serial = max([state.receipt, *(outcome.serial for outcome in standing.outcomes)])
        if serial > state.receipt or (standing.removed and state.model):
            asked = [] if serial > state.receipt else state.withdrawals
            wipe = Wipe(removed=True).sign(self._identity, self._ticket.fleet.id)
            self._change(
                model=None, parts=[], counts=[], receipt=serial, withdrawals=asked, wipe=wipe
            )
        elif not state.withdrawals:
            self._retry = None

    def _install(self, deploy: messages.Deploy, state: messages.Hello) -> None:
        """It checks the signature, and keeps only the names of the parts."""
        body = deploy.manifest.verified(self._ticket.fleet.coordinator.signing, MANIFEST_CONTEXT)
        manifest = from_json(body, Manifest)
        if state.model is None or manifest.version > state.model:
            model = from_json(manifest.description, Description)
            self._change(
                model=manifest.version,
                parts=[model.graphs, model.encoder, model.weights],
                counts=[_ROWS_OF_A_CLASS] * len(model.classes.names),
                wipe=Wipe(manifest.version).sign(self._identity, self._ticket.fleet.id),
            )

    def _change(self, **changes: object) -> None:
        if isinstance(state := self._state, messages.Hello):
            self._state = msgspec.structs.replace(state, revision=state.revision + 1, **changes)
            self._announce()

    def _announce(self) -> None:
        self._retry = hello_retries(self._link.now())
        self._channel.send(COORDINATOR, self._state)


def main(parameters: int, tickets: list[Ticket]) -> None:
    def live(ticket: Ticket) -> None:
        fleet, name = ticket.fleet, ticket.device
        inbox = fleet.topics.inbox(name)
        link = MqttLink(fleet.broker, name, inbox, lambda: ticket.access, patient=True)
        device = crowd[name] = StandIn(ticket, link, parameters)
        while True:
            device.step(0.5)

    crowd: dict[str, StandIn] = {}
    for ticket in tickets:
        threading.Thread(target=live, args=[ticket], daemon=True).start()
    for line in sys.stdin:
        if device := crowd.get(line.strip()):
            device.wants_to_leave = True


if __name__ == "__main__":
    main(int(sys.argv[1]), [Ticket.from_bytes(Path(name).read_bytes()) for name in sys.argv[2:]])
