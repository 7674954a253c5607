import msgspec
import numpy as np
import pytest

from protocol.crypto.keys import Identity
from protocol.errors import Rejected
from protocol.model.encoder import Encoder, Flows, Quantiles, Schema, Vocabulary
from protocol.model.manifest import Classes, Graphs, Model, Version
from protocol.model.tensors import Tensor

SIGNER = Identity(b"coordinator")
KEY = SIGNER.public.signing
ENCODER = Encoder(
    Schema(["bytes"], ["proto"], "label"),
    [Quantiles(np.array([0, 10], "<f4").tobytes(), np.array([-1, 1], "<f4").tobytes())],
    [Vocabulary(["tcp", "udp"], slots=3)],
)
CONTENT = {
    "network": "edge",
    "classes": Classes(["Benign", "Scan"], [0]),
    "graphs": Graphs(b"predict", b"step", parameters=2, batch=1, features=1),
    "encoder": ENCODER,
    "weights": Tensor.encode(np.array([1, 2], np.float32), "float32"),
}
OTHER = {
    "network": "other",
    "classes": CONTENT["classes"].masking([1]),
    "graphs": Graphs(b"other", b"step", 2, 1, 1),
    "encoder": msgspec.structs.replace(ENCODER, vocabularies=[]),
    "weights": Tensor.encode(np.array([1, 3], np.float32), "float32"),
}


def release(sequence=1, **changes):
    return Model.release(SIGNER, fleet="f", version=Version(1, sequence), **CONTENT | changes)


def test_a_model_file_reads_back():
    model = Model.from_bytes(release().to_bytes(), KEY)
    assert (model.version, model.encoder, model.weights.tolist()) == ((1, 1), ENCODER, [1, 2])


@pytest.mark.parametrize("part", OTHER)
def test_the_digest_covers_everything_that_decides_an_answer(part):
    assert release(**{part: OTHER[part]}).digest != release().digest


def test_the_digest_does_not_depend_on_the_version():
    assert release(sequence=2).digest == release().digest


def test_a_change_to_any_byte_of_the_file_is_refused():
    data = release().to_bytes()
    for place in range(len(data)):
        changed = data[:place] + bytes([data[place] ^ 2]) + data[place + 1 :]
        with pytest.raises(Rejected):
            Model.from_bytes(changed, KEY)


def test_another_key_is_refused():
    with pytest.raises(Rejected, match="bad signature"):
        Model.from_bytes(release().to_bytes(), Identity(b"other").public.signing)


def test_the_weights_of_another_signed_model_are_refused():
    with pytest.raises(Rejected, match="missing or altered"):
        Model.assemble(release().signed, release(weights=OTHER["weights"]).parts.values(), KEY)


@pytest.mark.parametrize("part", ["graphs", "encoder", "weights"])
def test_a_signed_part_in_an_unknown_form_is_rejected(part):
    with pytest.raises(Rejected, match="malformed"):
        getattr(release(**{part: ["int4", b""]}), part)


def test_a_new_epoch_outranks_any_sequence():
    assert Version(2, 0) > Version(1, 10) > Version(1, 9)


def test_the_encoder_interpolates_clamps_and_leaves_unknown_words_at_zero():
    flows = Flows(
        np.array([[2.5], [-7], [1e30]], np.float32),
        np.array([["udp"], ["tcp"], ["sctp"]], object),
        np.full(3, "", object),
    )
    assert ENCODER.encode(flows).tolist() == [[-0.5, 0, 1, 0], [-1, 1, 0, 0], [1, 0, 0, 0]]
