"""A ridge head over a forest's leaves, as a model family."""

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
from coordinator.models.forest import blame, collecting, disagreement, solving, trees
from coordinator.store.ledger import HOUSE, Draft, Drafting
from coordinator.store.records import Recipe, class_source
from coordinator.training.environment import Environment, NoQuorum, Participant
from coordinator.wording import abridged
from edge_sdk.common.learning.inference import detects_nothing
from protocol.arrays import Mask
from protocol.errors import InvalidInput
from protocol.model.encoder import Flows
from protocol.model.manifest import NO_GRAPHS, Classes, Graphs, Model

_SEED_BELOW = 192  # of 256; no exact removal rests on validation rows, so fewer will do
_MOST_LEFT_OUT = 0.2  # of the devices in a stored forest, when it moves to fixed trees


class ForestFamily(ModelFamily):
    books, learns_canaries, removes_at_once = "statistics", False, True

    def __init__(self, *, needs_own_rows: bool) -> None:
        self.needs_own_rows = needs_own_rows

    def recipe(self, model: str) -> Recipe:
        return Recipe(rounds=1)

    def check_rounds(self, rounds: int) -> None:
        if rounds != 1:
            raise InvalidInput(
                "a forest is solved in one round; leave --rounds out, or use the model `edge`"
            )

    def seed_part(self, flows: Flows, random: np.random.Generator) -> Mask:
        """A row's side depends on no other row."""
        return np.array([digest[0] < _SEED_BELOW for digest in plain_digests(flows)], bool)

    def found(self, founding: Founding) -> tuple[Draft, Graphs]:
        if founding.schema.shape:
            raise InvalidInput("the forest takes tables of flows, not arrays; use another model")
        rows, classes = founding.seed_rows, founding.classes
        return trees.first_draft(founding.schema, rows, classes, founding.source), NO_GRAPHS

    def can_train(self, env: Environment) -> bool:
        """Counts stay valid however long a device is away, so a run takes whoever is there."""
        return bool(env.present())

    def can_remove(self, env: Environment) -> bool:
        return True

    def begin_run(self, env: Environment, *, from_scratch: bool) -> Draft:
        return fresh_draft(env) if from_scratch else env.ledger.draft()

    def train_round(self, env: Environment, draft: Draft, number: int, rounds: int) -> Draft:
        is_stored = not solving.has_fixed_trees(env.ledger.base_under(draft))
        if not (moved := is_stored and _moved_to_fixed_trees(env, draft)):
            _count(env, draft)
        solving.solve(env, draft := moved or draft)
        if draft.base:
            draft.left_out = {device.name for device in _lacking(env, draft)}
        return draft

    def widen(self, model: Model) -> tuple[Graphs, Widen]:
        leaves = model.encoder.leaves
        return NO_GRAPHS, lambda old: np.pad(old.reshape(leaves, -1), ((0, 0), (0, 1))).ravel()

    def attribute(
        self, ledger: Drafting, mistakes: Mistakes, paused: set[str], compute: str
    ) -> Attribution:
        return blame.attribute(ledger, mistakes, paused)

    def paused(self, ledger: Drafting, classes: Classes, owners: set[str]) -> Draft:
        solving.solve_without(ledger, draft := ledger.draft(), classes, owners)
        return draft

    def disagreements(self, ledger: Drafting, draft: Draft, classes: Classes) -> list[Disagreement]:
        return disagreement.disagreements(ledger, draft, classes)

    def largest_reply(self, model: Model) -> int:
        return 2**24

    def is_blank(self, ledger: Drafting, model: Model) -> bool:
        return ledger.lineage.isdisjoint(map(class_source, model.classes.live))

    def advice(self, ledger: Drafting, model: Model) -> str:
        if detects_nothing(model):
            return (
                "The forest has learned no attack, so it DETECTS NOTHING. Add labelled attacks on "
                "a device, and run `rescind train`."
            )
        if not solving.has_fixed_trees(base := ledger.base):
            return (
                "This forest is from an earlier release, so a removal can cost it trees. The next "
                "`rescind train` moves it to fixed ones."
            )
        if not base.lineage and self.needs_own_rows:
            return (
                "The trees that were grown on the coordinator's rows have gone with a removal; "
                "`rescind train --from-scratch` grows them again."
            )
        return ""


def fresh_draft(env: Environment) -> Draft:
    """With no device's statistics, and with trees that no excluded class has shaped."""
    source, classes = env.own_source, env.model.classes.masking(env.excluded_classes())
    return trees.first_draft(env.schema, env.raw_seed_rows(), classes, source)


def _count(env: Environment, draft: Draft) -> None:
    before = env.ledger.statistics_of(draft, HOUSE)
    collecting.count_own_rows(env, draft)
    counted = collecting.collect(env, draft, _unpaused(env))
    if not counted and draft.statistics[HOUSE] == before:
        raise NoQuorum("no device sent its statistics; start `rescind-edge run` on them")


def _moved_to_fixed_trees(env: Environment, stored: Draft) -> Draft | None:
    """New trees need new counts, so the move would cost the fleet what absent devices taught."""
    taught = {d.name: d for d in env.staying() if env.ledger.statistics_of(stored, d.pseudonym)}

    def costs_too_much(away: set[str]) -> bool:
        def classes(names: set[str]) -> set[int]:
            held = (env.ledger.statistics_of(stored, taught[name].pseudonym) for name in names)
            return {int(i) for owned in held if owned for i in np.flatnonzero(owned.packed.rows)}

        too_many = len(away) > _MOST_LEFT_OUT * len(taught)
        if too_much := too_many or not classes(away) <= classes(taught.keys() - away):
            stored.notes.append(
                f"The forest keeps its old trees, since fixed ones would leave out "
                f"{abridged(sorted(away))}; `rescind train --from-scratch` moves it regardless."
            )
        return too_much

    able = [device for device in _unpaused(env) if env.is_online(device.name)]
    if not able or costs_too_much(taught.keys() - {device.name for device in able}):
        return None
    counted = collecting.collect(env, moved := fresh_draft(env), able)
    if not counted or costs_too_much(taught.keys() - {device.name for device in counted}):
        return None
    moved.notes.append("The forest has moved to fixed trees.")
    return moved


def _unpaused(env: Environment) -> list[Participant]:
    return [device for device in env.active() if not device.is_paused]


def _lacking(env: Environment, draft: Draft) -> list[Participant]:
    """Devices that the ledger has counts of, and that have not counted for a draft's new trees."""
    stored = env.ledger.draft()
    uncounted = (device for device in env.staying() if device.pseudonym not in draft.statistics)
    return [device for device in uncounted if env.ledger.statistics_of(stored, device.pseudonym)]
