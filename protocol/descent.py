"""The proof, from the log, that a model descends from the one that a removal left."""

from itertools import pairwise

from protocol.errors import Rejected, VerificationError
from protocol.log import Excerpt, ModelReleased
from protocol.model import Model
from protocol.parsing import from_json
from protocol.statement import Removal


def verify(proof: bytes, key: bytes, removal: Removal, model: Model) -> None:
    """`proof` is an excerpt of the log that holds every release from the one to the other."""
    try:
        places = from_json(proof, Excerpt).verified(key, removal.fleet)
        line = [from_json(entry, ModelReleased) for entry in sorted(places, key=places.__getitem__)]
    except Rejected as error:
        raise VerificationError(f"the proof of descent is not authentic: {error}") from error
    ends = (line[0], line[-1].version, line[-1].digest) if line else None
    unbroken = all(later.parent == earlier.digest for earlier, later in pairwise(line))
    if not unbroken or ends != (removal.after, model.version, model.digest):
        raise VerificationError("the log does not lead from the cleaned model to this one")
