"""Where a transformer's blocks and heads lie in the flat weight vector."""

from dataclasses import dataclass

import numpy as np
import torch

from coordinator.models.neural.network import Network
from coordinator.models.neural.transformer import FlowTransformer
from protocol.arrays import Ints


@dataclass(frozen=True)
class Anatomy:
    """Indices into the weights."""

    blocks: Ints  # (blocks, size)
    outlets: Ints  # (blocks, size): with these at zero, a block is the identity
    heads: Ints  # (blocks, heads, 3, size): the query, key and value matrices

    @classmethod
    def of(cls, network: Network) -> "Anatomy | None":
        body = network.module.features
        if not isinstance(body, FlowTransformer):
            return None
        places = network.named(torch.arange(network.size))

        def under(*prefixes: str) -> Ints:
            return np.array(
                [
                    np.concatenate(
                        [
                            place.numpy().ravel()
                            for prefix in prefixes
                            for name, place in places.items()
                            if name.startswith(f"features.blocks.{block}.{prefix}")
                        ]
                    )
                    for block in range(body.shape.blocks)
                ]
            )

        projections = under("query.weight", "key.weight", "value.weight")
        heads = projections.reshape(body.shape.blocks, 3, body.shape.heads, -1).swapaxes(1, 2)
        return cls(under(""), under("mix.", "narrow."), heads)
