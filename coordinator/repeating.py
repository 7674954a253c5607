"""Make a removal again, on a folder that was restored from before it."""

from coordinator.enrolment import issue_canary
from coordinator.removal.intake import Intake, _sources
from coordinator.state.records import Member, Request, class_source
from protocol.statement import Removal


class RepeatIntake(Intake):
    def repeat(self, removal: Removal, members: list[Member]) -> None:
        """File a removal again, on a folder that was restored from before it."""
        asked, exact = removal.request, self.store.config.exact
        if asked.scope == "own":
            self.forget_own(asked.rows, repeats=asked.number)
            return
        # No device is there to help, and no removal is repeated more weakly than it was made.
        method = "retrain" if removal.method == "retrain" or asked.scope == "class" else "auto"
        plan = self._plan(asked.scope, "auto" if exact else method)
        if asked.scope == "class":
            subjects = names = asked.subjects
            sources = [class_source(self.store.model.classes.names.index(names[0]))]
        else:
            subjects, names = [m.pseudonym for m in members], [m.name for m in members]
            sources = _sources(members)
        for member in members:
            if asked.scope == "rows":
                issue_canary(self.store, member, self.entropy)
            else:
                member.state, member.revoked = "leaving", member.revoked or asked.compromised
        demand = self._demand(
            asked.scope, subjects, compromised=asked.compromised, consent=asked.consent
        )
        self._file(Request(demand, names, sources, plan, repeats=asked.number), members)
