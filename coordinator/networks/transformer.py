"""The detector: a pre-norm transformer over one flow, read out at its CLS token.

Activations are laid out as (width, tokens * rows). With so few tokens and so narrow a width,
only the rows give onnxruntime runs that are long enough to vectorise.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

_FEW_TOKENS = 12  # up to here, attention is faster by broadcasting than by tiny matrix products


@dataclass(frozen=True)
class Shape:
    tokens: int | None  # made by a dense layer, or else one for each input
    width: int
    blocks: int
    heads: int
    feed_forward: int


EDGE = Shape(tokens=4, width=32, blocks=3, heads=4, feed_forward=64)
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
        scores = torch.einsum("hdqr,hdkr->hrqk", query * scale, key)
        return torch.einsum("hrqk,hdkr->hdqr", scores.softmax(dim=-1), value)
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


class DenseTokens(nn.Module):
    def __init__(self, inputs: int, width: int, tokens: int) -> None:
        super().__init__()
        self.width, self.tokens = width, tokens
        self.layer = Dense(inputs, width * tokens)

    def forward(self, flows: Tensor) -> Tensor:
        return self.layer.forward(flows.T).view(self.width, self.tokens, -1)


class FeatureTokens(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(width, inputs, 1) * width**-0.5)
        self.bias = nn.Parameter(torch.randn(width, inputs, 1) * width**-0.5)

    def forward(self, flows: Tensor) -> Tensor:
        return flows.T * self.weight + self.bias


class FlowTransformer(nn.Module):
    """Encoded flows (rows, inputs) to features (rows, width)."""

    def __init__(self, shape: Shape, inputs: int) -> None:
        super().__init__()
        self.shape, tokens = shape, 1 + (shape.tokens or inputs)
        self.cls = nn.Parameter(torch.randn(shape.width, 1, 1) * 0.02)
        self.tokenise = (
            DenseTokens(inputs, shape.width, shape.tokens)
            if shape.tokens
            else FeatureTokens(inputs, shape.width)
        )
        self.blocks = nn.Sequential(
            *(Block(shape, tokens, cls_only=n == shape.blocks) for n in range(1, shape.blocks + 1))
        )

    def forward(self, flows: Tensor) -> Tensor:
        tokens = torch.cat([self.cls.expand(-1, -1, flows.shape[0]), self.tokenise(flows)], dim=1)
        return _normed(self.blocks(tokens.flatten(1))).T
