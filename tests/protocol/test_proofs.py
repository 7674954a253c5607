import base64
from hashlib import sha256

import pytest
from msgspec.structs import replace

from protocol.crypto import dsse
from protocol.crypto.keys import Identity, framed, from_pem, to_pem
from protocol.crypto.merkle import Tree, is_consistent, verify_inclusion
from protocol.errors import RescindError, VerificationError
from protocol.receipts.checkpoints import Checkpoint, Note, origin_of
from protocol.receipts.log import Excerpt

SIGNER = Identity(b"signer")
KEY = SIGNER.public.signing


def entries(size):
    return [b"entry %d" % number for number in range(size)]


def largest_power_below(size):
    return 1 << (size - 1).bit_length() - 1


def slow_root(leaves):
    """RFC 6962, section 2.1."""
    if len(leaves) < 2:
        return sha256(b"\x00" + leaves[0] if leaves else b"").digest()
    k = largest_power_below(len(leaves))
    return sha256(b"\x01" + slow_root(leaves[:k]) + slow_root(leaves[k:])).digest()


def slow_path(index, leaves):
    """RFC 6962, section 2.1.1."""
    if len(leaves) == 1:
        return []
    k = largest_power_below(len(leaves))
    if index < k:
        return [*slow_path(index, leaves[:k]), slow_root(leaves[k:])]
    return [*slow_path(index - k, leaves[k:]), slow_root(leaves[:k])]


def test_roots_and_proofs_are_those_of_the_rfc():
    for size in range(35):
        leaves, tree = entries(size), Tree(entries(size))
        assert tree.root == slow_root(leaves)
        for index, leaf in enumerate(leaves):
            assert tree.proof(index) == slow_path(index, leaves)
            verify_inclusion(leaf, index, size, tree.proof(index), tree.root)


@pytest.mark.parametrize("size", [1, 2, 5, 8, 13])
def test_every_tampered_proof_is_refused(size):
    tree = Tree(entries(size))
    for index, leaf in enumerate(entries(size)):
        proof = tree.proof(index)
        places = range(len(proof))
        forgeries = [
            (b"other", index, proof),
            (leaf, index, [*proof, bytes(32)]),
            *((leaf, other, proof) for other in range(-1, size + 1) if other != index),
            *((leaf, index, proof[:i] + proof[i + 1 :]) for i in places),
            *((leaf, index, [*proof[:i], bytes(32), *proof[i + 1 :]]) for i in places),
        ]
        for entry, place, path in forgeries:
            with pytest.raises(VerificationError):
                verify_inclusion(entry, place, size, path, tree.root)


def slow_consistency(old_size, leaves, is_whole=True):
    """RFC 6962, section 2.1.2."""
    if old_size == len(leaves):
        return [] if is_whole else [slow_root(leaves)]
    k = largest_power_below(len(leaves))
    if old_size <= k:
        return [*slow_consistency(old_size, leaves[:k], is_whole), slow_root(leaves[k:])]
    return [*slow_consistency(old_size - k, leaves[k:], False), slow_root(leaves[:k])]


def test_consistency_is_that_of_the_rfc_and_holds_for_no_other_log():
    for size in range(1, 20):
        tree = Tree(leaves := entries(size))
        for old_size in range(1, size + 1):
            proof, old = tree.consistency(old_size), (old_size, slow_root(leaves[:old_size]))
            rewritten = old_size, slow_root([*leaves[: old_size - 1], b"other"])
            assert proof == slow_consistency(old_size, leaves)
            assert is_consistent(old, (size, tree.root), proof)
            assert not is_consistent(rewritten, (size, tree.root), proof)
            assert not is_consistent(old, (size, bytes(32)), proof)
            assert old_size == size or not is_consistent((size, tree.root), old, proof)
            assert not proof or not is_consistent(old, (size, tree.root), proof[:-1])


def test_a_note_names_just_those_who_cosigned_that_checkpoint():
    checkpoint, gateways = Checkpoint("rescind/f/1", 7, bytes(32)), [Identity(b"a"), Identity(b"b")]
    keys = [each.public.signing for each in gateways]
    signed = [checkpoint.cosign(gateways[0], 5), checkpoint._replace(size=8).cosign(gateways[1], 5)]

    note = Note(checkpoint.note(SIGNER, zip(keys, signed, strict=True)))

    assert (note.verified(KEY), note.witnesses(keys)) == (checkpoint, {keys[0]})
    with pytest.raises(VerificationError):
        note.verified(keys[0])


def test_dsse_takes_either_alphabet_no_key_id_and_a_bad_signature_before_a_good_one():
    envelope = dsse.sign(SIGNER, "kind", payload := b"\xfb\xff" * 9 + b"!")
    (good,), (other,) = envelope.signatures, dsse.sign(Identity(b"x"), "kind", payload).signatures
    url_safe = base64.urlsafe_b64encode(base64.b64decode(good.sig)).decode()
    signatures = [replace(other, keyid=good.keyid), dsse.Signature("?"), dsse.Signature(url_safe)]

    written = dsse.Envelope("kind", base64.urlsafe_b64encode(payload).decode(), signatures)

    assert "-" in written.payload
    assert written.verified(KEY, "kind") == payload


def test_an_excerpt_proves_its_entries_for_one_fleet_only():
    excerpt = Excerpt.prove(SIGNER, origin_of("fleet", 1), entries(6), [4, 1, 4])
    assert excerpt.verified(KEY, "fleet") == {b"entry 1": 1, b"entry 4": 4}
    with pytest.raises(VerificationError, match="another fleet"):
        excerpt.verified(KEY, "other")


def test_the_pre_authentication_encoding_is_that_of_dsse():
    encoded = dsse.pre_authentication_encoding("http://example.com/HelloWorld", b"hello world")
    assert encoded == b"DSSEv1 29 http://example.com/HelloWorld 11 hello world"
    assert dsse.pre_authentication_encoding("é", b"") == "DSSEv1 2 é 0 ".encode()


def test_a_dsse_signature_binds_payload_type_and_key():
    envelope = dsse.sign(SIGNER, "kind", b"payload")
    assert envelope.verified(KEY, "kind") == b"payload"
    for forged, key, kind in [
        (replace(envelope, payload=dsse.encoded(b"other")), KEY, "kind"),
        (replace(envelope, payload_type="other"), KEY, "other"),
        (replace(envelope, signatures=[]), KEY, "kind"),
        (envelope, KEY, "other"),
        (envelope, Identity(b"other").public.signing, "kind"),
    ]:
        with pytest.raises(VerificationError):
            forged.verified(key, kind)


def test_framing_puts_each_field_behind_its_length():
    assert framed("ab", b"", b"c") == b"\0\0\0\2ab\0\0\0\0\0\0\0\1c"


def test_a_public_key_reads_back_from_pem_and_other_text_does_not():
    assert from_pem(to_pem(KEY)) == KEY
    with pytest.raises(RescindError, match="not an Ed25519 public key"):
        from_pem(b"hello")
