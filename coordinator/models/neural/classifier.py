"""The form that every network takes here, and how a user's own module is brought into it."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from protocol.errors import InvalidInput

STATISTICS = ("running_mean", "running_log_variance")

_Stock = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d


class BookedNorm(nn.Module):
    """Batch normalisation whose running statistics are weights, so that the ledger books them.

    Variances are kept as logarithms, which stay valid whatever is subtracted or rounded.

    A training pass leaves a lag, whose gradient is each statistic less the batch's own.
    """

    def __init__(self, stock: _Stock, mean: Tensor, variance: Tensor) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = stock.weight, stock.bias, stock.eps
        self.running_mean = nn.Parameter(mean.clone())
        self.running_log_variance = nn.Parameter((variance + stock.eps).log())
        self.lags: list[Tensor] = []

    def forward(self, inputs: Tensor) -> Tensor:
        by_channel = (-1, *[1] * (inputs.dim() - 2))
        if self.training:
            others = [0, *range(2, inputs.dim())]
            mean = inputs.mean(others)
            centred = inputs - mean.view(by_channel)
            log_variance = ((centred * centred).mean(others) + self.eps).log()
            gaps = self.running_mean - mean.detach()
            log_gaps = self.running_log_variance - log_variance.detach()
            self.lags.append((gaps * gaps + log_gaps * log_gaps).sum() / 2)
        else:
            centred = inputs - self.running_mean.view(by_channel)
            log_variance = self.running_log_variance
        scale = (-log_variance / 2).exp()
        scaled = centred * (scale if self.weight is None else scale * self.weight).view(by_channel)
        return scaled if self.bias is None else scaled + self.bias.view(by_channel)


def book_statistics(module: nn.Module) -> None:
    for name, part in list(module.named_modules()):
        # A subclass may do more than normalise, so it is left as it is.
        stock = type(part).forward is nn.BatchNorm1d.forward
        if stock and isinstance(part, _Stock):
            mean, variance = part.running_mean, part.running_var
            if mean is not None and variance is not None:
                module.set_submodule(name, BookedNorm(part, mean, variance))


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
            raise InvalidInput("its head shares its weight with another layer; untie them")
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
        raise InvalidInput(
            "it has no linear head; end it with an nn.Linear, and return that layer's output as is"
        )
    if logits.shape != (len(rows), classes):
        raise InvalidInput(f"its head gives {tuple(logits.shape[1:])} values for {classes} classes")
    head = calls[-1][0]
    if head.bias is None:
        raise InvalidInput("its head has no bias; give it one")
    return linears[head], head


@torch.no_grad()
def _refuse_other_statistics(whole: nn.Module, rows: Tensor) -> None:
    """A buffer that training changes would hold data outside the ledger."""
    before = {name: buffer.clone() for name, buffer in whole.named_buffers()}
    whole.train()(rows)
    for name, buffer in whole.eval().named_buffers():
        if not torch.equal(buffer, before[name]):
            raise InvalidInput(
                f"training changes its buffer {name.partition('.')[2]}, which could never be "
                "unlearned; use nn.BatchNorm, or a layer without running statistics"
            )
