"""Ask leaving devices for steps that a removal cannot do without."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

import msgspec

from coordinator.learning.context import Context
from protocol.errors import Rejected, RescindError
from protocol.parsing import unpack
from protocol.steps import Step

T = TypeVar("T")


class DeviceFault(RescindError):
    """The device vanished or broke the protocol, so the request must go on without it."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"the device dropped out: {problem}")


@contextmanager
def rejections_as_faults(round_number: int) -> Iterator[None]:
    try:
        yield
    except Rejected as error:
        raise DeviceFault(f"round {round_number} was {error}") from error


@contextmanager
def asking_all(
    context: Context, steps: Mapping[str, Step], reply: type[T]
) -> Iterator[dict[str, T]]:
    """The answers are there after the block. Every device has to give one."""
    decoder = msgspec.msgpack.Decoder(reply)
    with context.fleet.asking(
        steps,
        lambda data: unpack(data, decoder),
        context.seed(),
        vital=True,
        patience=context.patience,
    ) as poll:
        yield poll.answers
    for problem in poll.refusals.values():
        raise DeviceFault(problem)


def ask_all(context: Context, steps: Mapping[str, Step], reply: type[T]) -> dict[str, T]:
    with asking_all(context, steps, reply) as answers:
        return answers
