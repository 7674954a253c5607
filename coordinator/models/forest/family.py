"""The `exact` model as a model family."""

import numpy as np

from coordinator.data.splitting import plain_digests
from coordinator.models.family import Founding, ModelFamily, Widen
from coordinator.models.forest import collecting, growing
from coordinator.models.forest.ridge import exact_graphs
from coordinator.store.ledger import Draft
from coordinator.store.records import Recipe, own_source
from coordinator.training.environment import Environment, NoQuorum
from protocol.arrays import Mask
from protocol.errors import InvalidInput
from protocol.model.encoder import Flows
from protocol.model.manifest import Graphs, Model

_SEED_BELOW = 192  # of 256; no exact removal rests on validation rows, so fewer will do


class ExactFamily(ModelFamily):
    books, learns_canaries, removes_at_once = "statistics", False, True

    def recipe(self, model: str) -> Recipe:
        return Recipe(rounds=1)

    def seed_part(self, flows: Flows, random: np.random.Generator) -> Mask:
        """A row's side depends on no other row."""
        return np.array([digest[0] < _SEED_BELOW for digest in plain_digests(flows)], bool)

    def found(self, founding: Founding) -> tuple[Draft, Graphs]:
        classes = founding.classes
        draft = growing.first_draft(founding.schema, founding.seed_rows, classes, own_source(0))
        return draft, exact_graphs(draft.encoder.leaves, classes)

    def begin_run(self, env: Environment, *, from_scratch: bool) -> Draft:
        afresh = from_scratch or collecting.is_outgrown(env)
        return collecting.fresh_draft(env) if afresh else env.ledger.draft()

    def train_round(self, env: Environment, draft: Draft, number: int, rounds: int) -> None:
        """Statistics add up whoever is missing, so one device is a quorum."""
        if not collecting.collect(env, draft, env.active()):
            raise NoQuorum("no device sent its statistics; start `rescind-edge run` on them")
        collecting.solve(env, draft)

    def widen(self, model: Model) -> tuple[Graphs, Widen]:
        leaves, classes = model.encoder.leaves, len(model.classes.names) + 1
        growing.check_classes(classes)
        graphs = exact_graphs(leaves, classes)
        return graphs, lambda amount: np.pad(amount.reshape(leaves, -1), ((0, 0), (0, 1))).ravel()

    def largest_reply(self, model: Model) -> int:
        return 2**24

    def check_rounds(self, rounds: int) -> None:
        if rounds != 1:
            raise InvalidInput("the exact model is solved in one round; leave --rounds out")
