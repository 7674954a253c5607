"""Batch normalisation whose running statistics are weights, so that the ledger books them."""

from torch import Tensor, nn

STATISTICS = ("running_mean", "running_log_variance")

_Stock = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d


class BookedNorm(nn.Module):
    """Variances are kept as logarithms, which stay valid whatever is subtracted or rounded.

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
