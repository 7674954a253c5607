"""One real receipt, and every way to spoil it."""

import hashlib
import json
import shutil
from datetime import timedelta
from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace

from benchmarks.simulator import Simulator
from edge_sdk import VerificationError, verify
from edge_sdk.common.storage.layout import KEY_FILE, MODEL_FILE, receipt_path
from protocol.crypto import dsse
from protocol.crypto.keys import Identity
from protocol.model.manifest import Model, Version
from protocol.model.tensors import Tensor
from protocol.receipts import receipt
from protocol.receipts.checkpoints import Checkpoint, origin_of
from protocol.receipts.log import Excerpt, leaf
from protocol.receipts.selector import Selector
from protocol.receipts.withdrawal import Withdrawal

pytestmark = pytest.mark.xdist_group("receipts")  # so that `real` is built once


@pytest.fixture(scope="module")
def real(templates, tmp_path_factory):
    root = tmp_path_factory.mktemp("receipt")
    fleet = Simulator.copy_of(templates / "trained", root / "copy", seed=1)
    before, old = fleet.model, shutil.copy(fleet.store.folder / MODEL_FILE, root / "old")
    request = fleet.withdraw("d0")
    found = SimpleNamespace(
        file=receipt_path(fleet.devices["d0"].folder, request.number),
        data=request.receipt,
        removal=request.removal,
        signer=fleet.store.identity,
        key=fleet.store.identity.public.signing,
        key_file=fleet.store.folder / KEY_FILE,
        model_file=fleet.store.folder / MODEL_FILE,
        old_file=old,
        before=before,
        after=fleet.model,
    )
    fleet.close()
    return found


def changes(value):
    """Every copy of a JSON value in which one leaf differs or one list item is missing."""
    if isinstance(value, dict):
        yield from (value | {key: new} for key in value for new in changes(value[key]))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield value[:index] + value[index + 1 :]
            yield from ([*value[:index], new, *value[index + 1 :]] for new in changes(item))
    elif isinstance(value, str):
        yield ("B" if value.startswith("A") else "A") + value[1:]
    else:
        yield not value if value is None or isinstance(value, bool) else value + 1


def reissue(real, order=list, **fields):
    """What a careless coordinator could sign: other statements, or its log in another order."""
    removal = replace(real.removal, **fields)
    signed = dsse.sign(real.signer, receipt.PAYLOAD_TYPE, receipt.statement(removal))
    log = order([leaf(entry) for entry in receipt.entries(removal, signed.content)])
    excerpt = Excerpt.prove(real.signer, origin_of(removal.fleet, 1), log, range(len(log)))
    return receipt.Receipt(*msgspec.structs.astuple(signed), excerpt).to_bytes()


def model_file(real, path, weights_of, ahead):
    after = real.after
    model = Model.release(
        real.signer, fleet=after.manifest.fleet, network="edge", classes=after.classes,
        version=Version(after.version.epoch, after.version.sequence + ahead), graphs=after.graphs,
        encoder=after.encoder, weights=Tensor.encode(weights_of.weights, "float32"),
    )  # fmt: skip
    path.write_bytes(model.to_bytes())
    return path


def test_the_device_ends_with_an_authentic_receipt_of_its_own_request(real):
    verification = verify(real.file, real.key_file)
    assert verification.forgetting_shown
    assert verification.removal.request.consent
    assert verification.removal.after.digest == real.after.digest


def test_a_change_to_any_signed_field_is_refused(real):
    envelope = msgspec.json.decode(real.data, type=receipt.Receipt)
    statement = json.loads(envelope.content)
    payloads = [msgspec.json.encode(changed) for changed in changes(statement)]
    assert len(payloads) > 60
    for payload in payloads:
        with pytest.raises(VerificationError, match="signature does not match"):
            receipt.verify(replace(envelope, payload=dsse.encoded(payload)).to_bytes(), real.key)


def test_a_change_to_any_signature_proof_index_entry_or_checkpoint_is_refused(real):
    document = json.loads(real.data)
    del document["signatures"][0]["keyid"]  # which is only a hint
    assert receipt.verify(json.dumps(document).encode(), real.key) == real.removal
    for changed in changes(document):
        with pytest.raises(VerificationError):
            receipt.verify(json.dumps(changed).encode(), real.key)


def test_a_change_to_any_line_of_the_checkpoint_is_refused(real):
    envelope = msgspec.json.decode(real.data, type=receipt.Receipt)
    origin, size, root = envelope.log.head(real.key)
    for changed in (
        (f"{origin}1", size, root),
        (origin, size + 1, root),
        (origin, size, bytes(32)),
    ):
        signature = envelope.log.checkpoint.partition("\n\n")[2]
        note = f"{Checkpoint(*changed).text.decode()}\n{signature}"
        forged = replace(envelope, log=replace(envelope.log, checkpoint=note))
        with pytest.raises(VerificationError, match="signature does not match"):
            receipt.verify(forged.to_bytes(), real.key)


def test_the_log_binds_a_requests_time_and_selector(real):
    asked, selector = real.removal.request, Selector.of(bytes(16), ["10.0.0.1"])
    others = [
        replace(asked, received=asked.received + timedelta(seconds=1)),
        replace(asked, selector=selector),
        replace(asked, selector=replace(selector, keep_out=True)),
        replace(asked, binding=1),
    ]
    assert len({each.commitment() for each in (asked, *others)}) == 5


def test_the_model_file_is_a_subject(real):
    statement = json.loads(msgspec.json.decode(real.data, type=receipt.Receipt).content)
    digest = hashlib.sha256(real.model_file.read_bytes()).hexdigest()
    assert {"name": "model.rescind", "digest": {"sha256": digest}} in statement["subject"]


def test_another_key_is_refused(real):
    with pytest.raises(VerificationError, match="not signed with this key"):
        receipt.verify(real.data, Identity(b"other").public.signing)


@pytest.mark.parametrize(
    "data",
    [b"", b"[]", b"\xff", b'{"x":' + b"[" * 10**5, bytes(receipt.MAX_RECEIPT + 1)],
    ids=["empty", "list", "binary", "deep", "huge"],
)
def test_other_files_are_refused(real, data):
    with pytest.raises(VerificationError):
        receipt.verify(data, real.key)


@pytest.mark.parametrize(
    ("order", "cause"),
    [
        (lambda log: log[1:], "not proven"),
        (lambda log: [*log[1:], log[0]], "canary was logged only after"),
        (lambda log: [*log[:-3], log[-2], log[-3], log[-1]], "impossible order"),
        (lambda log: [log[-1], *log[:-1]], "impossible order"),
    ],
)
def test_a_signed_log_in_the_wrong_order_is_refused(real, order, cause):
    assert receipt.verify(reissue(real), real.key) == real.removal
    with pytest.raises(VerificationError, match=cause):
        receipt.verify(reissue(real, order), real.key)


def test_models_that_do_not_follow_one_another_are_refused(real):
    with pytest.raises(VerificationError, match="do not follow"):
        receipt.verify(reissue(real, after=replace(real.removal.after, parent="0")), real.key)


@pytest.mark.parametrize(
    ("scope", "fleet", "cause"), [("rows", None, "something else"), ("device", "x", "signature")]
)
def test_consent_to_something_else_is_refused(real, scope, fleet, cause):
    device, request = Identity(b"device"), real.removal.request
    signed = Withdrawal("0" * 32, scope, 1).sign(device, fleet or real.removal.fleet)
    consent = replace(request.consent, key=device.public.signing, withdrawal=signed)
    with pytest.raises(VerificationError, match=cause):
        receipt.verify(reissue(real, request=replace(request, consent=consent)), real.key)


def test_the_model_option_repeats_the_canary_test(real, edge):
    result = edge(
        "verify",
        real.file,
        "--key",
        real.key_file,
        "--model",
        real.model_file,
        "--strict",
        "--json",
    )
    (retest,), (stated,) = json.loads(result.out)["retests"], real.removal.canaries
    assert (result.status, retest["passed"]) == (0, True)
    assert retest["z"] == pytest.approx(stated.after, abs=0.01)


def test_an_older_model_is_refused(real):
    with pytest.raises(VerificationError, match="older than the removal"):
        verify(real.file, real.key_file, real.old_file)


def test_another_model_under_the_same_version_is_refused(real, tmp_path):
    with pytest.raises(VerificationError, match="not the one"):
        verify(real.file, real.key_file, model_file(real, tmp_path / "m", real.before, ahead=0))


def test_a_file_that_is_no_model_is_refused(real):
    with pytest.raises(VerificationError, match="not a model signed with this key"):
        verify(real.file, real.key_file, real.file)


def test_a_later_model_passes_unless_it_remembers_again(real, tmp_path):
    for weights, shown in [(real.after, True), (real.before, False)]:
        later = model_file(real, tmp_path / "m", weights, ahead=1)
        assert verify(real.file, real.key_file, later).forgetting_shown == shown


def test_a_stated_z_that_the_model_does_not_give_is_refused(real, tmp_path):
    (test,) = real.removal.canaries
    (tmp_path / "r").write_bytes(reissue(real, canaries=[replace(test, after=test.after + 1)]))
    with pytest.raises(VerificationError, match="the receipt states z"):
        verify(tmp_path / "r", real.key_file, real.model_file)


def test_a_class_that_is_back_in_the_model_is_not_forgotten(real, tmp_path):
    (tmp_path / "r").write_bytes(reissue(real, masked=["Scan"]))
    assert not verify(tmp_path / "r", real.key_file, real.model_file).forgetting_shown


def test_only_strict_fails_an_authentic_receipt_that_shows_no_forgetting(real, edge, tmp_path):
    (tmp_path / "r").write_bytes(reissue(real, forgetting_shown=False))
    arguments = "verify", tmp_path / "r", "--dir", real.key_file.parent
    lenient, strict = edge(*arguments), edge(*arguments, "--strict")
    assert (lenient.status, strict.status) == (0, 1)
    assert lenient.out.endswith("Authentic: yes\nForgetting shown: no\n")
