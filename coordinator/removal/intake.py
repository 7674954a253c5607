"""Accept a deletion request. Once it is stored, its data takes no part in training."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import msgspec

from coordinator.data import owning
from coordinator.enrolment import Entropy, issue_canary
from coordinator.removal import plans
from coordinator.state.own_rows import DIGEST
from coordinator.state.records import Member, Request, class_source, device_source, now, own_source
from coordinator.state.store import Store
from edge_sdk.readers.labels import class_index
from protocol.errors import Rejected, RescindError
from protocol.keys import Signed
from protocol.log import RequestReceived
from protocol.statement import Consent, Demand, Scope
from protocol.withdrawal import Withdrawal

_MOST_OPEN_WITHDRAWALS = 16


@dataclass(frozen=True)
class Intake:
    store: Store
    entropy: Entropy
    withdrawal_method: str = "auto"
    custom_methods: Collection[str] = ()

    def __post_init__(self) -> None:
        self._plan("device", self.withdrawal_method, withdrawn=True)  # a wrong name fails now
        for name in self.custom_methods:
            plans.check_custom(name)

    def forget_devices(
        self, names: Sequence[str], *, method: str, compromised: bool, strict: bool
    ) -> int:
        plan = self._plan("device", method, compromised=compromised)
        with self.store.database.transaction():
            members = [self.store.member(name) for name in dict.fromkeys(names)]
            if compromised and len(members) == 1 and members[0].state == "leaving":
                return self._mark_compromised(members[0], plan)
            for member in members:
                if member.state in ("leaving", "removed"):
                    raise RescindError(
                        f"{member.name} is covered by request {member.requests[-1]}; "
                        "see `rescind requests`"
                    )
            demand = self._demand("device", [m.pseudonym for m in members], compromised=compromised)
            request = Request(demand, [m.name for m in members], _sources(members), plan, strict)
            for member in members:
                member.state, member.revoked = "leaving", member.revoked or compromised
            return self._file(request, members)

    def forget_class(self, name: str, *, method: str, strict: bool) -> int:
        plan = self._plan("class", method)
        with self.store.database.transaction():
            classes = self.store.model.classes.masking(self.store.excluded_classes())
            index = class_index(classes, name)
            name, left = classes.names[index], set(classes.live) - {index}
            if index in classes.masked:
                raise RescindError(f"{name} is covered by a request; see `rescind requests`")
            if not classes.benign and len(left) < 2:
                raise RescindError(f"a classifier needs two classes, so {name} must stay")
            if classes.benign and (
                left.isdisjoint(classes.benign) or left.issubset(classes.benign)
            ):
                kind = "benign" if index in classes.benign else "attack"
                raise RescindError(f"{name} is the last {kind} class, and a detector needs one")
            demand = self._demand("class", [name])
            return self._file(Request(demand, [name], [class_source(index)], plan, strict), [])

    def forget_own(self, rows: bytes, *, repeats: int = 0) -> int:
        """The coordinator's own rows with these digests are deleted at once."""
        with self.store.database.transaction():
            owning.delete(self.store, rows)
            sources = list(map(own_source, range(self.store.own_rows.generation)))
            demand = self._demand("own", [f"{len(rows) // DIGEST:,} rows"])
            demand, plan = msgspec.structs.replace(demand, rows=rows), self._plan("own", "auto")
            return self._file(Request(demand, demand.subjects, sources, plan, repeats=repeats), [])

    def withdrawal(self, name: str, signed: Signed) -> None:
        """A device repeats its withdrawal until it holds the receipt; only the first counts."""
        store = self.store
        with store.database.transaction():
            member = store.members[name]
            key = member.keys.signing if member.keys else b""
            asked = Withdrawal.verify(signed, key, store.config.fleet.id)
            earlier = [store.requests[number] for number in member.requests]
            if member.state != "active" or any(r.withdrawal == asked.id for r in earlier):
                return
            if sum(request.state != "deployed" for request in earlier) >= _MOST_OPEN_WITHDRAWALS:
                raise Rejected("oversized", "too many open withdrawals")
            demand = self._demand(asked.scope, [member.pseudonym], consent=Consent(key, signed))
            plan = self._plan(asked.scope, self.withdrawal_method, withdrawn=True)
            request = Request(demand, [name], _sources([member]), plan, withdrawal=asked.id)
            if asked.scope == "device":
                member.state = "leaving"
            else:
                issue_canary(store, member, self.entropy)
            self._file(request, [member])

    def retry(self, number: int, method: str) -> None:
        with self.store.database.transaction():
            request = self.store.request(number)
            if request.state != "failed":
                raise RescindError(
                    f"request {number} is {request.state}; only a failed one is retried"
                )
            demand, withdrawn = request.demand, bool(request.withdrawal)
            request.plan = self._plan(
                demand.scope, method, withdrawn=withdrawn, compromised=demand.compromised
            )
            request.move("scheduled")
            self.store.requests[number] = request

    def _plan(
        self, scope: Scope, method: str, *, withdrawn: bool = False, compromised: bool = False
    ) -> list[str]:
        if self.store.config.exact:
            return plans.starting_at(method, plans.EXACT)
        if scope in ("class", "own"):
            return plans.starting_at(method, plans.CLASS if scope == "class" else plans.OWN)
        if method in self.custom_methods:
            return [plans.OPERATOR[0], method, *plans.OPERATOR[1:]]
        return plans.for_devices(method, withdrawn=withdrawn, compromised=compromised)

    def _mark_compromised(self, member: Member, plan: list[str]) -> int:
        member.revoked = True
        self.store.members[member.name] = member
        with self.store.requests.edit(member.requests[-1]) as request:
            request.demand = msgspec.structs.replace(request.demand, compromised=True)
            if request.state == "failed":
                request.plan = plan
                request.move("scheduled")
        return request.number

    def _demand(
        self,
        scope: Scope,
        subjects: list[str],
        *,
        compromised: bool = False,
        consent: Consent | None = None,
    ) -> Demand:
        number = self.store.requests.next_number()
        return Demand(number, scope, subjects, now(), self.entropy(16), compromised, consent)

    def _file(self, request: Request, members: list[Member]) -> int:
        self.store.requests[request.number] = request
        self.store.append(RequestReceived(request.demand.commitment()))
        for member in members:
            member.requests.append(request.number)
            self.store.members[member.name] = member
        return request.number


def _sources(members: list[Member]) -> list[str]:
    return [
        device_source(member.pseudonym, generation)
        for member in members
        for generation in range(member.canaries[-1].version + 1)
    ]
