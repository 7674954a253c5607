"""Networks as a model family."""

from collections.abc import Callable
from functools import cache, partial
from importlib.metadata import version
from typing import TYPE_CHECKING

import numpy as np

from coordinator.data.encoder import fit_encoder
from coordinator.data.splitting import deal
from coordinator.extras import require_extra
from coordinator.models.family import Attribution, Founding, Mistakes, ModelFamily, Widen
from coordinator.models.neural import blame
from coordinator.models.neural.base import clean_base, fit_base, network_for, network_of
from coordinator.store.ledger import Draft, Drafting
from coordinator.store.own_rows import OwnRows
from coordinator.store.records import Recipe
from coordinator.training import fedavg
from coordinator.training.environment import Environment
from coordinator.training.learning_rates import training_schedule
from edge_sdk.common.learning.runtime import Engine, runtime_for
from protocol.arrays import Ints, Mask
from protocol.errors import InvalidInput
from protocol.model.encoder import Flows
from protocol.model.manifest import Classes, Graphs, Model

if TYPE_CHECKING:
    from coordinator.models.neural.network import Network

_WARM_STARTS = {"paper": 16, "cnn": 300}  # steps, so that `init` takes under a minute on a CPU


class NeuralFamily(ModelFamily):
    books, learns_canaries, removes_at_once = "updates", True, False

    def recipe(self, model: str) -> Recipe:
        """The defaults were tuned for `edge`."""
        if model == "edge":
            return Recipe(rounds=50, gradient_rounds=30)
        steps = _WARM_STARTS.get(model, Recipe().warm_start_steps)
        return Recipe(steps, learning_rate=1e-3, tilt=0.0)

    def seed_part(self, flows: Flows, random: np.random.Generator) -> Mask:
        return np.asarray(deal(flows, lambda: [0.5, 0.5], random) == 0)

    def found(self, founding: Founding) -> tuple[Draft, Graphs]:
        founding.progress("exporting the network", 0)
        from coordinator.models.neural.export import export
        from coordinator.models.neural.network import Network, compute_device, engine_for

        encoder = fit_encoder(founding.schema, founding.seed_rows.flows)
        device = compute_device(founding.compute)
        network = Network(founding.model, encoder.shape, len(founding.classes.names), device)
        graphs, rows = export(network), founding.seed_rows.examples(encoder)
        engine = engine_for(graphs, device, lambda: network)
        base = fit_base(
            network,
            engine,
            encoder,
            rows,
            founding.recipe,
            founding.random,
            founding.source,
            founding.progress,
        )
        return Draft.from_base(base), graphs

    def begin_run(self, env: Environment, *, from_scratch: bool) -> Draft:
        ledger = env.ledger
        # As after a restore that had to fit the base to whatever rows were left.
        provisional = env.own_source not in ledger.base.lineage and not ledger.drift.rounds
        return Draft.from_base(clean_base(env)) if from_scratch or provisional else ledger.draft()

    def train_round(self, env: Environment, draft: Draft, number: int, rounds: int) -> Draft:
        schedule = training_schedule(env.recipe, rounds, draft.drift.rounds - number)
        fedavg.train_round(env, draft, schedule[number])
        return draft

    def widen(self, model: Model) -> tuple[Graphs, Widen]:
        """The new logit is the others' mean. That never wins, and each entry keeps its part."""
        require_extra("coordinator")
        from coordinator.models.neural.export import export
        from coordinator.models.neural.network import Network, compute_device

        classes, features = len(model.classes.names), model.graphs.features
        name, live = model.description.network, model.classes.live
        network = Network(name, model.encoder.shape, classes + 1, compute_device("cpu"))
        if network.size != model.graphs.parameters + features + 1:
            raise InvalidInput(
                f"more than the head of {name} depends on its classes, so none can be added"
            )

        def widen(amount: Ints) -> Ints:
            rows = amount[-classes * (features + 1) : -classes].reshape(classes, features)
            biases = amount[-classes:]
            row, bias = rows[live].sum(axis=0) // len(live), biases[live].sum() // len(live)
            return np.concatenate([amount[:-classes], row, biases, [bias]])

        return export(network), widen

    def attribute(
        self, ledger: Drafting, mistakes: Mistakes, paused: set[str], compute: str
    ) -> Attribution:
        require_extra("coordinator")
        model = mistakes.model
        engine = _engine(model.graphs, compute, partial(network_for, model, compute))
        return blame.attribute(engine, ledger, mistakes)

    def largest_reply(self, model: Model) -> int:
        return 4 * model.graphs.parameters + 2**20

    def check_rounds(self, rounds: int) -> None:
        """Any number will do."""

    def stand_in(self, seed: OwnRows, classes: Classes) -> OwnRows | None:
        """One blank row, so the base calls all flows alike."""
        if seed.without(classes.masked).labels:
            return None
        label = min(classes.live, key=lambda index: index not in classes.benign)
        numbers, words = seed.widths
        blank = Flows(
            np.zeros((1, numbers), "<f4"), np.full((1, words), "", object), np.full(1, "")
        )
        return OwnRows.counted(blank, np.array([label]), np.array([1]))

    def after_refitting(self, seed_rows: int) -> str:
        if not seed_rows:
            return "no seed row is left, so the model calls all flows alike and DETECTS NOTHING"
        return (
            f"the model was fitted to the {seed_rows:,} seed rows that are left, and to no device's"
        )

    def prepare(self, compute: str) -> None:
        require_extra("coordinator")
        if _may_use_gpu(compute):
            from coordinator.models.neural.network import compute_device

            compute_device(compute)

    def engine(self, env: Environment) -> Engine:
        return _engine(env.model.graphs, env.compute, lambda: network_of(env))


def _engine(graphs: Graphs, compute: str, network: Callable[[], "Network"]) -> Engine:
    if not _may_use_gpu(compute):
        return runtime_for(graphs)
    from coordinator.models.neural.network import compute_device, engine_for

    return engine_for(graphs, compute_device(compute), network)


@cache
def _may_use_gpu(compute: str) -> bool:
    """Without loading torch, which takes seconds, and which most work on a CPU never needs."""
    return compute == "cuda" or (compute == "auto" and not version("torch").endswith("+cpu"))
