"""A released model: a signed manifest and the three parts that it names by digest."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import msgspec
from msgspec import Struct

from protocol.arrays import Floats
from protocol.crypto.keys import Identity, Signed, heir, sha256
from protocol.errors import Rejected
from protocol.model.encoder import Encoder
from protocol.model.tensors import Tensor
from protocol.parsing import from_json, unpack

FORMAT = 1
SHARPNESS = 7.0  # a forest's logit for a sure answer; at 1, a softmax would be almost flat
MANIFEST_CONTEXT = ("rescind/manifest",)


class Version(NamedTuple):
    epoch: int
    sequence: int

    def __str__(self) -> str:
        return f"{self.epoch}.{self.sequence}"


class Graphs(Struct, frozen=True):
    """A network as two zlib-compressed ONNX graphs that take its weights as one flat input."""

    predict: bytes
    step: bytes
    parameters: int
    batch: int
    features: int  # width of the linear head, whose weight and bias end the flat vector
    statistics: int = 0  # how many of its first values are running statistics
    portion: int = 0  # if set, the rows that `step` takes: a batch's gradient is their mean

    def onnx(self) -> tuple[bytes, bytes]:
        return zlib.decompress(self.predict), zlib.decompress(self.step)


NO_GRAPHS = Graphs(b"", b"", 0, 0, 0)  # a forest's answer is a plain sum of its leaves' weights


class Classes(Struct, frozen=True):
    """A class keeps its index for good; forgetting it adds the index to `masked`."""

    names: list[str]
    benign: list[int]
    masked: list[int] = []

    @property
    def live(self) -> list[int]:
        return [index for index in range(len(self.names)) if index not in self.masked]

    def masking(self, indices: Iterable[int]) -> "Classes":
        return msgspec.structs.replace(self, masked=sorted({*self.masked, *indices}))


class Description(Struct, frozen=True, omit_defaults=True):
    """Everything that decides a model's answers. The digest of its bytes names the model."""

    network: str
    classes: Classes
    graphs: str
    encoder: str
    weights: str
    threshold: float | None = None  # of an alert's score; without one, the likeliest class decides
    budget: float | None = None  # the percentage of benign flows that may raise an alert


class Manifest(Struct, frozen=True):
    fleet: str
    version: Version
    description: bytes


class _File(Struct, frozen=True):
    format: int
    manifest: Signed
    parts: list[bytes]


class Predictor:
    """What it takes to answer: a description, and the parts that it names."""

    description: Description
    parts: dict[str, bytes]

    @property
    def classes(self) -> Classes:
        return self.description.classes

    @cached_property
    def graphs(self) -> Graphs:
        return unpack(self.parts[self.description.graphs], msgspec.msgpack.Decoder(Graphs))

    @cached_property
    def encoder(self) -> Encoder:
        return unpack(self.parts[self.description.encoder], msgspec.msgpack.Decoder(Encoder))

    @cached_property
    def weights(self) -> Floats:
        """A forest's are a table of its leaves by the classes."""
        size = self.encoder.leaves * len(self.classes.names) or self.graphs.parameters
        return self._weights().decode(size)

    @cached_property
    def scoring_digest(self) -> str:
        """Of the weights alone, whatever threshold or budget goes with them."""
        return sha256(self._weights().data).hex()

    def _weights(self) -> Tensor:
        return unpack(self.parts[self.description.weights], msgspec.msgpack.Decoder(Tensor))


@dataclass(frozen=True)
class Unreleased(Predictor):
    """A model that is only being judged."""

    description: Description
    parts: dict[str, bytes]

    @classmethod
    def assemble(cls, description: Description, parts: Iterable[bytes]) -> "Unreleased":
        return cls(description, _named_parts(description, parts))


@dataclass(frozen=True)
class Model(Predictor):
    signed: Signed
    manifest: Manifest
    description: Description
    parts: dict[str, bytes]

    @classmethod
    def release(
        cls,
        signer: Identity,
        *,
        fleet: str,
        version: Version,
        network: str,
        classes: Classes,
        graphs: Graphs,
        encoder: Encoder,
        weights: Tensor,
        threshold: float | None = None,
        budget: float | None = None,
    ) -> "Model":
        parts = [msgspec.msgpack.encode(part) for part in (graphs, encoder, weights)]
        first, second, third = (sha256(part).hex() for part in parts)
        description = Description(network, classes, first, second, third, threshold, budget)
        manifest = Manifest(fleet, version, msgspec.json.encode(description))
        signed = signer.signed(msgspec.json.encode(manifest), MANIFEST_CONTEXT)
        return cls.assemble(signed, parts, signer.public.signing)

    @classmethod
    def assemble(cls, signed: Signed, parts: Iterable[bytes], key: bytes) -> "Model":
        """Check the manifest's signature, then pick the parts that it names."""
        body = signed.verified(heir(key, signed.handovers), MANIFEST_CONTEXT)
        manifest = from_json(body, Manifest)
        description = from_json(manifest.description, Description)
        return cls(signed, manifest, description, _named_parts(description, parts))

    @classmethod
    def from_bytes(cls, data: bytes, key: bytes) -> "Model":
        file = unpack(data, msgspec.msgpack.Decoder(_File))
        if file.format > FORMAT:
            raise Rejected("malformed", f"model format {file.format} needs a newer Rescind")
        return cls.assemble(file.manifest, file.parts, key)

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(_File(FORMAT, self.signed, list(self.parts.values())))

    @property
    def digest(self) -> str:
        return sha256(self.manifest.description).hex()

    @property
    def version(self) -> Version:
        return self.manifest.version


def _named_parts(description: Description, parts: Iterable[bytes]) -> dict[str, bytes]:
    offered = {sha256(part).hex(): part for part in parts}
    named = (description.graphs, description.encoder, description.weights)
    if not offered.keys() >= set(named):
        raise Rejected("malformed", "a part of the model is missing or altered")
    return {digest: offered[digest] for digest in named}
