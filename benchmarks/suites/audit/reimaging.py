"""A poisoner is re-imaged, given clean rows, and withdraws. Is its receipt true?"""

from contextlib import closing
from functools import cached_property, partial
from pathlib import Path

from benchmarks import measures
from benchmarks.simulator import Simulator
from benchmarks.workspace import Figures, Workspace, model_of
from coordinator.demo.trigger import Trigger


class Scene:
    def __init__(self, space: Workspace) -> None:
        self.space, self.poisoner = space, space.attackers[0]
        self.trigger = Trigger.choose(space.split.coordinator, model_of(space.joined()), space.seed)

    @cached_property
    def poisoned(self) -> Path:
        def poison_and_train(fleet: Simulator) -> None:
            own = self.space.rows[self.poisoner]
            fleet.add(self.poisoner, self.trigger.poison(own, self.space.seed))
            fleet.train()

        return self.space.stage("poisoned", self.space.joined(), poison_and_train)

    @cached_property
    def withdrawn(self) -> Path:
        def reimage_and_withdraw(fleet: Simulator) -> None:
            fleet.reimage(self.poisoner, self.space.rows[self.poisoner])
            fleet.withdraw(self.poisoner)

        return self.space.stage("withdrawn", self.poisoned, reimage_and_withdraw)

    @cached_property
    def retrained(self) -> Path:
        forget = partial(Simulator.forget, names=[self.poisoner], method="retrain")
        return self.space.stage("retrained", self.poisoned, forget)

    def judge(self, folder: Path) -> Figures:
        model = model_of(folder)
        figures = measures.quality(self.space, model)
        figures["backdoor"] = self.trigger.success(model, self.space.split.test)
        with closing(Simulator(folder, self.space.seed)) as fleet:
            for removal in filter(None, (r.removal for r in fleet.store.requests.values())):
                figures["shown"] = 100 * removal.forgetting_shown
                figures["by_arfu"] = 100 * (removal.method == "arfu")
                figures["canary"] = max(test.after for test in removal.canaries)
        return figures
