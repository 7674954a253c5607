"""Half of the sites leave a forest, beside a fleet that never trained with them."""

from contextlib import closing

import numpy as np

from benchmarks.simulator import Simulator
from benchmarks.suites.sites.quality import train_and_promote, trained
from benchmarks.suites.sites.spaces import SiteSpace
from benchmarks.workspace import Figures
from coordinator.training.metrics import predictions_on
from protocol.errors import RescindError
from protocol.model.encoder import Flows

LEFT, RETRAINED, NEVER = "after they left", "after the next run", "never had them"
EVERYWHERE, STAYING = "all sites' test rows", "the staying sites' test rows"


def half_leave(space: SiteSpace) -> Figures:
    names = np.random.default_rng(space.seed).permutation(list(space.rows)).tolist()
    leaving, staying = names[: len(names) // 2], names[len(names) // 2 :]
    tests = {
        EVERYWHERE: space.split.test,
        STAYING: Flows.concatenate([space.test_rows[name] for name in staying]),
    }

    def scores(moment: str, fleet: Simulator) -> Figures:
        found = {rows: predictions_on(fleet.model, test).macro_f1() for rows, test in tests.items()}
        return {f"{moment}/{name}": value for name, value in found.items()}

    with space.scratch(trained(space)) as copy, closing(Simulator(copy, space.seed)) as fleet:
        for name in names:
            fleet.stop(name)
        for name in leaving:
            if not (request := fleet.forget([name])).receipt:
                raise RescindError(f"the removal failed: {request.activity}")
        found = scores(LEFT, fleet)
        for name in staying:
            fleet.start(name)
        fleet.settle()
        found["next run held"] = 100 * (train_and_promote(fleet).state != "published")
        found |= scores(RETRAINED, fleet)
    # The others keep their keys, and so their held-back rows: only the removals differ.
    with space.scratch(space.joined()) as copy, closing(Simulator(copy, space.seed)) as fleet:
        fleet.forget(leaving)
        train_and_promote(fleet)
        return found | scores(NEVER, fleet)
