"""Build a network from its name: one of ours, or `package.module:factory`."""

import math
import pkgutil

import torch
from torch import nn

from coordinator.models.neural.classifier import Classifier
from coordinator.models.neural.transformer import EDGE, PAPER, FlowTransformer
from protocol.errors import InvalidInput

TRANSFORMERS = {"edge": EDGE, "paper": PAPER}
_CNN = "coordinator.models.neural.cnn:cnn"
_FACTORIES = {"cnn": _CNN}
_MOVED = {"coordinator.networks.cnn:cnn": _CNN}  # under which release 0.1.0 stored the function


def build(name: str, shape: tuple[int, ...], classes: int, seed: int) -> Classifier:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if size := TRANSFORMERS.get(name):
            body = FlowTransformer(size, math.prod(shape))
            return Classifier(body, nn.Linear(size.width, classes))
        if ":" not in name and name not in _FACTORIES:
            names = ", ".join([*TRANSFORMERS, *_FACTORIES, "exact"])
            raise InvalidInput(
                f"there is no model {name!r}; choose from {names}, or give package.module:factory"
            )
        try:
            module = pkgutil.resolve_name((_FACTORIES | _MOVED).get(name, name))(shape, classes)
            if not isinstance(module, nn.Module):
                raise InvalidInput(f"it is a {type(module).__name__}, not a torch module")
            return Classifier.of(module, shape, classes)
        except Exception as error:  # the user's code, which may raise anything
            cause = str(error).partition("\n")[0]
            raise InvalidInput(f"the model {name} cannot be used: {cause}") from error
