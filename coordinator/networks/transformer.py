"""The detector: a pre-norm transformer over one flow, read out at its CLS token."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Shape:
    tokens: int | None  # made by a dense layer, or else one for each input
    width: int
    blocks: int
    heads: int
    feed_forward: int


EDGE = Shape(tokens=8, width=32, blocks=3, heads=4, feed_forward=64)
PAPER = Shape(tokens=None, width=128, blocks=6, heads=8, feed_forward=512)


class Block(nn.Module):
    def __init__(self, shape: Shape, *, cls_only: bool) -> None:
        super().__init__()
        self.heads = shape.heads
        self.cls_only = cls_only
        self.attention_norm = nn.LayerNorm(shape.width)
        self.query = nn.Linear(shape.width, shape.width)
        # A key bias cancels in the softmax, and Adam would amplify its rounding noise.
        self.key = nn.Linear(shape.width, shape.width, bias=False)
        self.value = nn.Linear(shape.width, shape.width, bias=False)
        self.mix = nn.Linear(shape.width, shape.width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(shape.width),
            nn.Linear(shape.width, shape.feed_forward),
            nn.ReLU(),
            nn.Linear(shape.feed_forward, shape.width),
        )

    def forward(self, tokens: Tensor) -> Tensor:  # (batch, tokens, width)
        normed = self.attention_norm(tokens)
        asking = slice(1) if self.cls_only else slice(None)
        query = self._split(self.query(normed[:, asking]))
        key, value = self._split(self.key(normed)), self._split(self.value(normed))
        # Written out, because the fused kernel's backward pass has no ONNX form.
        attention = (query @ key.mT * query.shape[-1] ** -0.5).softmax(dim=-1)
        tokens = tokens[:, asking] + self.mix((attention @ value).transpose(1, 2).flatten(2))
        return torch.add(tokens, self.feed_forward(tokens))

    def _split(self, tokens: Tensor) -> Tensor:  # -> (batch, heads, tokens, width / heads)
        return torch.unflatten(tokens, -1, (self.heads, -1)).transpose(1, 2)


class FeatureTokens(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, width) * width**-0.5)
        self.bias = nn.Parameter(torch.randn(inputs, width) * width**-0.5)

    def forward(self, flows: Tensor) -> Tensor:
        return flows[:, :, None] * self.weight + self.bias


class FlowTransformer(nn.Module):
    """Encoded flows (batch, inputs) to features (batch, width)."""

    def __init__(self, shape: Shape, inputs: int) -> None:
        super().__init__()
        self.shape = shape
        self.cls = nn.Parameter(torch.randn(1, 1, shape.width) * 0.02)
        self.tokenise: nn.Module = (
            nn.Sequential(
                nn.Linear(inputs, shape.tokens * shape.width),
                nn.Unflatten(-1, (shape.tokens, shape.width)),
            )
            if shape.tokens
            else FeatureTokens(inputs, shape.width)
        )
        self.blocks = nn.Sequential(
            *(Block(shape, cls_only=index == shape.blocks - 1) for index in range(shape.blocks))
        )
        self.norm = nn.LayerNorm(shape.width)

    def forward(self, flows: Tensor) -> Tensor:
        tokens = torch.cat([self.cls.expand(flows.shape[0], -1, -1), self.tokenise(flows)], dim=1)
        features: Tensor = self.norm(self.blocks(tokens)[:, 0])
        return features
