"""A ridge head over a forest's leaves, as a model family. Its two models differ in who grows it."""

import numpy as np

from coordinator.data.splitting import plain_digests
from coordinator.models.family import (
    Attribution,
    Disagreement,
    Founding,
    Mistakes,
    ModelFamily,
    Widen,
)
from coordinator.models.forest import (
    blame,
    collecting,
    disagreement,
    seed_trees,
    site_trees,
    solving,
)
from coordinator.models.forest.pruning import pruned
from coordinator.models.forest.ridge import forest_graphs
from coordinator.store.ledger import Balance, Draft, Drafting
from coordinator.store.records import Recipe
from coordinator.training.environment import Environment, NoQuorum
from protocol.arrays import Mask
from protocol.errors import InvalidInput, WrongState
from protocol.model.encoder import Flows
from protocol.model.manifest import Classes, Graphs, Model
from protocol.model.trees import TREES

_SEED_BELOW = 192  # of 256; no exact removal rests on validation rows, so fewer will do
_NOBODY = "no device sent its statistics; start `rescind-edge run` on them"


class _RidgeFamily(ModelFamily):
    books, learns_canaries, removes_at_once = "statistics", False, True

    def recipe(self, model: str) -> Recipe:
        return Recipe(rounds=1)

    def seed_part(self, flows: Flows, random: np.random.Generator) -> Mask:
        """A row's side depends on no other row."""
        return np.array([digest[0] < _SEED_BELOW for digest in plain_digests(flows)], bool)

    def train_round(self, env: Environment, draft: Draft, number: int, rounds: int) -> Draft:
        """Statistics add up whoever is missing, so one device is a quorum."""
        if not collecting.collect(env, draft, env.active(), env.patience):
            raise NoQuorum(_NOBODY)
        solving.solve(env, draft)
        return draft

    def widen(self, model: Model) -> tuple[Graphs, Widen]:
        leaves = model.encoder.leaves
        graphs = _graphs(leaves, len(model.classes.names) + 1)
        return graphs, lambda amount: np.pad(amount.reshape(leaves, -1), ((0, 0), (0, 1))).ravel()

    def attribute(
        self, ledger: Drafting, mistakes: Mistakes, paused: set[str], compute: str
    ) -> Attribution:
        return blame.attribute(ledger, mistakes, paused)

    def paused(self, ledger: Drafting, classes: Classes, owners: set[str]) -> Draft:
        left = solving.without_trees(ledger.base, owners)
        if site_trees.standing(ledger.base) and not site_trees.standing(left):
            raise WrongState("that would leave the forest no tree, so that it detects nothing")
        solving.solve_without(ledger, draft := ledger.draft(), classes, owners)
        return draft

    def disagreements(self, ledger: Drafting, draft: Draft, classes: Classes) -> list[Disagreement]:
        return disagreement.disagreements(ledger, draft, classes)

    def largest_reply(self, model: Model) -> int:
        return 2**24

    def check_rounds(self, rounds: int) -> None:
        if rounds != 1:
            raise InvalidInput("this model is solved in one round; leave --rounds out")


class ExactFamily(_RidgeFamily):
    """The coordinator's seed rows grow the trees."""

    holds_rows_back = False

    def found(self, founding: Founding) -> tuple[Draft, Graphs]:
        graphs = _graphs(seed_trees.TREES * seed_trees.LEAVES, len(founding.classes.names))
        rows, classes = founding.seed_rows, founding.classes
        return seed_trees.first_draft(founding.schema, rows, classes, founding.source), graphs

    def begin_run(self, env: Environment, *, from_scratch: bool) -> Draft:
        afresh = from_scratch or seed_trees.is_outgrown(env)
        return seed_trees.fresh_draft(env) if afresh else env.ledger.draft()


class ForestFamily(_RidgeFamily):
    """The sites grow the trees."""

    needs_own_rows = False

    def found(self, founding: Founding) -> tuple[Draft, Graphs]:
        if founding.schema.shape:
            raise InvalidInput("the forest takes tables of flows, not arrays; use another model")
        rows, classes = founding.seed_rows, founding.classes
        draft = site_trees.first_draft(founding.schema, rows, classes, founding.source)
        return draft, _graphs(draft.encoder.leaves, len(classes.names))

    def begin_run(self, env: Environment, *, from_scratch: bool) -> Draft:
        if not from_scratch:
            return pruned(env, set())
        return Draft.from_base(site_trees.base_of(env.schema, [None] * TREES, env.classes))

    def train_round(self, env: Environment, draft: Draft, number: int, rounds: int) -> Draft:
        if not env.present():
            raise NoQuorum(_NOBODY)
        if regrown := site_trees.regrown(env, draft, env.patience):
            return regrown
        if not site_trees.standing(env.ledger.base_under(draft)):
            raise NoQuorum("no device grew a tree; upgrade those that `rescind status` calls old")
        site_trees.count_own_rows(env, draft)
        return super().train_round(env, draft, number, rounds)

    def is_blank(self, base: Balance) -> bool:
        return not site_trees.standing(base)

    def advice(self, base: Balance) -> str:
        if not (standing := site_trees.standing(base)):
            return "The forest has no tree, so it DETECTS NOTHING until `rescind train` has run."
        advice = (
            f"The forest has {standing} of its {TREES} trees; `rescind train` grows the others."
        )
        return advice * (standing < TREES)


def _graphs(leaves: int, classes: int) -> Graphs:
    if classes > (most := 2**31 // leaves**2):  # packed statistics number their cells in 32 bits
        raise InvalidInput(f"this model takes up to {most} classes; use another")
    return forest_graphs(leaves, classes)
