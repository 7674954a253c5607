"""The method's heavy arithmetic, as batched torch work on the network's device."""

from collections.abc import Callable

import torch
from torch import Tensor

from coordinator.models.neural.network import Network

_VALUES_AT_ONCE = 2**24  # bounds the memory of stacked gradients
_SHADOW_RATE = 2e-3


def _chunk(network: Network) -> int:
    return max(1, _VALUES_AT_ONCE // network.size)


def _own_log_probability(
    network: Network, weights: Tensor, inputs: Tensor, labels: Tensor
) -> Tensor:
    return network.logits(weights, inputs).log_softmax(dim=-1).gather(1, labels[:, None])[:, 0]


def sensitivities(
    network: Network, weights: Tensor, inputs: Tensor, labels: Tensor, heads: Tensor
) -> tuple[Tensor, Tensor]:
    """Each row's Q, K and V gradient norms, summed by head, and the diagonal Fisher of all rows."""

    def one_row(at: Tensor, row: Tensor, label: Tensor) -> Tensor:
        return _own_log_probability(network, at, row[None], label[None])[0]

    per_row = torch.func.vmap(torch.func.grad(one_row), in_dims=(None, 0, 0))
    norms, fisher, size = [], torch.zeros_like(weights), _chunk(network)
    for rows, their_labels in zip(inputs.split(size), labels.split(size), strict=True):
        gradients = per_row(weights, rows, their_labels)
        norms.append(torch.linalg.vector_norm(gradients[:, heads], dim=-1).sum(dim=-1))
        fisher += gradients.square().sum(dim=0)
    return torch.cat(norms), fisher / len(labels)


@torch.no_grad()
def ablated_logits(network: Network, weights: Tensor, outlets: Tensor, inputs: Tensor) -> Tensor:
    """(blocks, rows, classes), each with one block replaced by the identity."""
    variants = weights.expand(len(outlets), -1).scatter(1, outlets, 0.0)
    each = torch.func.vmap(network.logits, in_dims=(0, None))
    return torch.cat([each(variants, rows) for rows in inputs.split(_chunk(network))], dim=1)


def forget_gradients(
    network: Network, bounded: bool, weights: Tensor, inputs: Tensor, labels: Tensor
) -> Tensor:
    """What an honest device would send for each of the (trials, batch) rows."""

    def loss(at: Tensor, rows: Tensor, their_labels: Tensor) -> Tensor:
        own = _own_log_probability(network, at, rows, their_labels)
        return (-torch.log1p(-own.exp() / 2) if bounded else own).mean()

    each = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0, 0), chunk_size=_chunk(network))
    gradients: Tensor = each(weights, inputs, labels)
    return gradients


def train_shadows(
    network: Network,
    start: Tensor,
    inputs: Tensor,
    labels: Tensor,
    draws: Tensor,
    progress: Callable[[float], None],
) -> Tensor:
    """Fine-tune copies of `start` side by side, on the (steps, shadows, batch) rows of `draws`."""

    def loss(at: Tensor, rows: Tensor) -> Tensor:
        return -_own_log_probability(network, at, inputs[rows], labels[rows]).mean()

    each = torch.func.vmap(torch.func.grad(loss), chunk_size=_chunk(network))
    stack = start.repeat(draws.shape[1], 1)
    optimiser = torch.optim.Adam([stack], _SHADOW_RATE)
    for step, rows in enumerate(draws):
        optimiser.param_groups[0]["lr"] = _SHADOW_RATE * (1 - step / len(draws))
        stack.grad = each(stack, rows)
        optimiser.step()
        progress(step / len(draws))
    return stack
