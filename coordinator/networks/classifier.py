"""The form that every network takes here, and how a user's own module is brought into it."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from coordinator.networks.normalisation import BookedNorm, book_statistics
from protocol.errors import RescindError

_PROBE_ROWS = 3


class Classifier(nn.Module):
    """Flat encoded rows to logits, and the features that the linear head made them from."""

    def __init__(self, features: nn.Module, head: nn.Linear) -> None:
        super().__init__()
        self.features = features
        self.head = head  # registered last, so it ends the flat vector

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        features = self.features(inputs)
        return self.head(features), features

    def take_lags(self) -> Iterator[Tensor]:
        """What the last training pass left in the batch-norm layers."""
        for part in self.modules():
            while isinstance(part, BookedNorm) and part.lags:
                yield part.lags.pop()

    @classmethod
    def of(cls, module: nn.Module, shape: tuple[int, ...], classes: int) -> "Classifier":
        """Cut `module` in two at its last linear layer."""
        whole = nn.Sequential(nn.Unflatten(1, shape), module).eval()
        rows = torch.rand(_PROBE_ROWS, *shape).flatten(1)
        name, head = _head(whole, rows, classes)
        whole.set_submodule(name, nn.Identity())
        if any(weight is head.weight for weight in whole.parameters()):
            raise RescindError("its head shares its weight with another layer; untie them")
        book_statistics(whole)
        _refuse_other_statistics(whole, rows)
        classifier = cls(whole, head)
        list(classifier.take_lags())  # the probe's own
        return classifier


@torch.no_grad()
def _head(whole: nn.Module, rows: Tensor, classes: int) -> tuple[str, nn.Linear]:
    linears = {part: name for name, part in whole.named_modules() if type(part) is nn.Linear}
    calls: list[tuple[nn.Linear, Tensor]] = []
    hooks = [
        part.register_forward_hook(lambda layer, _, output: calls.append((layer, output.clone())))
        for part in linears
    ]
    logits = whole(rows)
    for hook in hooks:
        hook.remove()
    if not (calls and isinstance(logits, Tensor) and torch.equal(logits, calls[-1][1])):
        raise RescindError(
            "it has no linear head; end it with an nn.Linear, and return that layer's output as is"
        )
    if logits.shape != (len(rows), classes):
        raise RescindError(f"its head gives {tuple(logits.shape[1:])} values for {classes} classes")
    head = calls[-1][0]
    if head.bias is None:
        raise RescindError("its head has no bias; give it one")
    return linears[head], head


@torch.no_grad()
def _refuse_other_statistics(whole: nn.Module, rows: Tensor) -> None:
    """A buffer that training changes would hold data outside the ledger."""
    before = {name: buffer.clone() for name, buffer in whole.named_buffers()}
    whole.train()(rows)
    for name, buffer in whole.eval().named_buffers():
        if not torch.equal(buffer, before[name]):
            raise RescindError(
                f"training changes its buffer {name.partition('.')[2]}, which could never be "
                "unlearned; use nn.BatchNorm, or a layer without running statistics"
            )
