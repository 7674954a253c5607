"""The detector: a pre-norm transformer over one flow, read out at its first token.

Activations are laid out as (width, tokens * rows). With so few tokens and so narrow a width,
only the rows give onnxruntime runs that are long enough to vectorise.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

_FREQUENCIES = (1.0, 3.0, 9.0, 27.0)
_WAVE_UNITS = 64
_FEW_TOKENS = 12  # up to here, attention is faster by broadcasting than by tiny matrix products


@dataclass(frozen=True)
class Shape:
    tokens: int | None  # made by dense layers, or else a CLS token and one for each input
    width: int
    blocks: int
    heads: int
    feed_forward: int


EDGE = Shape(tokens=3, width=32, blocks=2, heads=4, feed_forward=64)
PAPER = Shape(tokens=None, width=128, blocks=6, heads=8, feed_forward=512)


class Dense(nn.Linear):
    def forward(self, columns: Tensor) -> Tensor:
        mixed = self.weight @ columns
        return mixed if self.bias is None else mixed + self.bias[:, None]


def _normed(columns: Tensor) -> Tensor:
    """RMS norm. It needs no scale or shift of its own, since a dense layer always follows."""
    return columns * ((columns * columns).mean(dim=0, keepdim=True) + 1e-5).rsqrt()


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Each is (heads, width / heads, tokens, rows)."""
    scale = query.shape[1] ** -0.5
    if key.shape[2] > _FEW_TOKENS:
        # Each permutation moves one axis, which onnxruntime does far faster than einsum's.
        query, key, value = (each.permute(3, 0, 1, 2) for each in (query * scale, key, value))
        return (value @ (query.mT @ key).softmax(dim=-1).mT).permute(1, 2, 3, 0)
    scores = (key[:, :, :, None] * query[:, :, None]).sum(dim=1) * scale
    powers = (scores - scores.detach().amax(dim=1, keepdim=True)).exp()
    attention = powers / powers.sum(dim=1, keepdim=True)
    return torch.sum(value[:, :, :, None] * attention[:, None], dim=2)


class Block(nn.Module):
    def __init__(self, shape: Shape, tokens: int, *, cls_only: bool) -> None:
        super().__init__()
        self.heads, self.tokens, self.cls_only = shape.heads, tokens, cls_only
        self.query = Dense(shape.width, shape.width)
        # A key bias cancels in the softmax, and Adam would amplify its rounding noise.
        self.key = Dense(shape.width, shape.width, bias=False)
        self.value = Dense(shape.width, shape.width, bias=False)
        self.mix = Dense(shape.width, shape.width)
        self.widen = Dense(shape.width, shape.feed_forward)
        self.narrow = Dense(shape.feed_forward, shape.width)

    def forward(self, columns: Tensor) -> Tensor:
        asking = normed = _normed(columns)
        if self.cls_only:
            columns, asking = self._cls(columns), self._cls(normed)
        query = self._by_head(self.query(asking), 1 if self.cls_only else self.tokens)
        key, value = (self._by_head(layer(normed), self.tokens) for layer in (self.key, self.value))
        columns = columns + self.mix(_attend(query, key, value).reshape(len(columns), -1))
        return torch.add(columns, self.narrow(self.widen(_normed(columns)).relu()))

    def _cls(self, columns: Tensor) -> Tensor:
        by_token = columns.view(len(columns), self.tokens, -1)
        return torch.split(by_token, [1, self.tokens - 1], dim=1)[0][:, 0]

    def _by_head(self, columns: Tensor, tokens: int) -> Tensor:
        return columns.view(self.heads, len(columns) // self.heads, tokens, -1)


class WaveTokens(nn.Module):
    """Each input also enters as sines and cosines, with which a small network can draw the sharp
    boundaries that decision trees find in flows. The waves start silent and the quick ones are
    faint, or few rows of smooth data would be learned by heart.
    """

    def __init__(self, inputs: int, width: int, tokens: int) -> None:
        super().__init__()
        self.width, self.tokens = width, tokens
        self.hidden = Dense(inputs * (1 + 2 * len(_FREQUENCIES)), _WAVE_UNITS)
        self.layer = Dense(_WAVE_UNITS, width * tokens)
        with torch.no_grad():
            nn.init.uniform_(self.hidden.weight[:, :inputs], -(inputs**-0.5), inputs**-0.5)
            self.hidden.weight[:, inputs:] = 0

    def forward(self, flows: Tensor) -> Tensor:
        columns = flows.T
        waves = [
            wave(columns * (math.pi * frequency)) * frequency**-0.5
            for frequency in _FREQUENCIES
            for wave in (torch.sin, torch.cos)
        ]
        hidden = self.hidden(torch.cat([columns, *waves])).relu()
        return self.layer.forward(hidden).view(self.width, self.tokens, -1)


class FeatureTokens(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.cls = nn.Parameter(torch.randn(width, 1, 1) * 0.02)
        self.weight = nn.Parameter(torch.randn(width, inputs, 1) * width**-0.5)
        self.bias = nn.Parameter(torch.randn(width, inputs, 1) * width**-0.5)

    def forward(self, flows: Tensor) -> Tensor:
        cls = self.cls.expand(-1, -1, flows.shape[0])
        return torch.cat([cls, flows.T * self.weight + self.bias], dim=1)


class FlowTransformer(nn.Module):
    """Encoded flows (rows, inputs) to features (rows, width)."""

    def __init__(self, shape: Shape, inputs: int) -> None:
        super().__init__()
        self.shape, tokens = shape, shape.tokens or 1 + inputs
        self.tokenise = (
            WaveTokens(inputs, shape.width, shape.tokens)
            if shape.tokens
            else FeatureTokens(inputs, shape.width)
        )
        self.blocks = nn.Sequential(
            *(Block(shape, tokens, cls_only=n == shape.blocks) for n in range(1, shape.blocks + 1))
        )

    def forward(self, flows: Tensor) -> Tensor:
        return _normed(self.blocks(self.tokenise(flows).flatten(1))).T
