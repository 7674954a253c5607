"""Backward operators that ONNX lacks or runs slowly, written with ones that it has."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions

aten = torch.ops.aten


def decompositions() -> dict[Any, Callable[..., Any]]:
    return {
        **core_aten_decompositions(),
        **get_decompositions([aten.native_layer_norm_backward, aten.native_group_norm_backward]),
        aten.threshold_backward.default: _relu,
        aten.empty_permuted.default: lambda size, _layout, **options: torch.zeros(size, **options),
        aten.convolution.default: _contiguous_convolution,
        aten.convolution_backward.default: _convolution,
        aten.max_pool2d_with_indices_backward.default: _max_pool,
        aten.avg_pool2d_backward.default: _average_pool,
    }


def _relu(gradient: Tensor, output: Tensor, threshold: float) -> Tensor:
    # The stock form is a Where, which onnxruntime does not vectorise.
    return gradient * (output > threshold).to(gradient.dtype)


def _contiguous_convolution(inputs: Tensor, *settings: Any) -> Any:
    """After a channels-last one, pooling restrides its output, which ONNX cannot express."""
    if inputs.is_contiguous():
        return NotImplemented
    return aten.convolution.default(inputs.contiguous(), *settings)


def _convolution(
    gradient: Tensor,
    inputs: Tensor,
    kernel: Tensor,
    _bias_sizes: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> Any:
    if transposed:
        return NotImplemented
    geometry = stride, padding, dilation, groups
    return (
        _spread(gradient, kernel, inputs.shape[2:], *geometry) if wanted[0] else None,
        _correlate(gradient, inputs, kernel.shape[2:], *geometry) if wanted[1] else None,
        gradient.sum([0, *range(2, gradient.dim())]) if wanted[2] else None,
    )


def _spread(
    gradient: Tensor,
    kernel: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """A convolution's gradient with respect to inputs of `size`."""
    axes = zip(size, kernel.shape[2:], stride, padding, dilation, strict=True)
    unreached = [(n + 2 * p - d * (k - 1) - 1) % s for n, k, s, p, d in axes]
    return torch.convolution(
        gradient, kernel, None, stride, padding, dilation, True, unreached, groups
    )


def _correlate(
    gradient: Tensor,
    inputs: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """Its gradient with respect to a kernel of `size`: a convolution with rows as channels."""
    by_group = inputs.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2)
    sums = torch.convolution(
        by_group, gradient.transpose(0, 1), None, dilation, padding, stride, False,
        [0] * len(size), groups,
    )  # fmt: skip
    return sums.transpose(0, 1)[(slice(None), slice(None), *(slice(n) for n in size))]


def _max_pool(gradient: Tensor, inputs: Tensor, *settings: Any) -> Tensor:
    winners = settings[-1].flatten(2)
    zeros = torch.zeros_like(inputs).flatten(2)
    return zeros.scatter_add(2, winners, gradient.flatten(2)).view(inputs.shape)


def _average_pool(
    gradient: Tensor,
    inputs: Tensor,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None,
) -> Any:
    if ceil_mode or divisor or (any(padding) and not count_padding):
        return NotImplemented
    channels = inputs.shape[1]
    kernel = gradient.new_full((channels, 1, *window), 1 / (window[0] * window[1]))
    return _spread(gradient, kernel, inputs.shape[2:], stride or window, padding, (1, 1), channels)
