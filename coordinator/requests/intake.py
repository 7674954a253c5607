"""Accept a deletion request. Once it is stored, its data takes no part in training."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import date

from msgspec.structs import replace

from coordinator.fleet.enrolment import Entropy, issue_canary
from coordinator.models import family_of
from coordinator.models.family import ModelFamily
from coordinator.requests import erasure, own_rows
from coordinator.store.changes import Author
from coordinator.store.folder import Store
from coordinator.store.own_rows import ALL_PARTS, DIGEST
from coordinator.store.records import (
    Member,
    Request,
    class_source,
    deadline,
    now,
    own_source,
    sources_of,
)
from coordinator.unlearning import registry
from coordinator.unlearning.registry import METHODS, Methods
from edge_sdk.common.readers.labels import class_index
from protocol.crypto.keys import Signed
from protocol.errors import InvalidInput, Rejected, WrongState
from protocol.receipts.log import RequestReceived
from protocol.receipts.selector import Found, Selector, order_and_statement
from protocol.receipts.statement import Consent, DeletionRequest, Erased, Scope
from protocol.receipts.withdrawal import Withdrawal

_MOST_OPEN_WITHDRAWALS = 16
_GONE = ("leaving", "removed")


@dataclass(frozen=True)
class Intake:
    store: Store
    entropy: Entropy
    withdrawal_method: str = "auto"
    methods: Methods = field(default_factory=lambda: METHODS)
    role: str = "owner"  # of whoever asks
    reference: str = ""
    due: date | None = None
    filed_by: str = ""

    def __post_init__(self) -> None:
        self._plan("device", self.withdrawal_method, withdrawn=True)  # a wrong name fails now

    def forget_devices(
        self, names: Sequence[str], *, method: str, compromised: bool, strict: bool
    ) -> int:
        """A device that is leaving, or has left approximately, can be asked more of."""
        plan = self._plan("device", method, compromised=compromised)
        more = strict or method == "retrain"
        with self.store.database.transaction():
            members = [self.store.member(name) for name in dict.fromkeys(names)]
            covering = [self._covering(member) for member in members]
            for member, earlier in zip(members, covering, strict=True):
                if earlier and not (compromised and not earlier.removal):
                    _require_more(member.name, earlier, more)
                member.revoked |= compromised
                member.state = member.state if earlier else "leaving"
                self.store.members[member.name] = member
            first = covering[0]
            if first and not first.removal and all(each == first for each in covering):
                return self._tighten(first, method, plan, strict=strict, compromised=compromised)
            followed = [each for each in covering if each and each.removal]
            if followed:
                plan, method = (registry.plan_after_approximate(self._family, method), "retrain")
            asked = self._asked("device", [m.pseudonym for m in members], compromised=compromised)
            names, sources = [member.name for member in members], self._all_sources(members)
            for earlier in (each for each in followed if set(each.subjects) <= set(names)):
                self._note_follow_up(earlier, asked.number)
            return self._file(Request(asked, names, sources, plan, strict, method=method), members)

    def forget_class(self, name: str, *, method: str, strict: bool) -> int:
        plan = self._plan("class", method)
        with self.store.database.transaction():
            classes = self.store.model.classes.masking(self.store.excluded_classes())
            index = class_index(classes, name)
            name, left = classes.names[index], set(classes.live) - {index}
            if index in classes.masked:
                *_, earlier = (
                    request
                    for request in self.store.requests.values()
                    if (request.asked.scope, request.subjects) == ("class", [name])
                )
                _require_more(name, earlier, strict or method == "retrain")
                if not earlier.removal:
                    return self._tighten(earlier, method, plan, strict=strict)
                return self._follow_up(earlier, method, strict=strict)
            if not classes.benign and len(left) < 2:
                raise WrongState(f"a classifier needs two classes, so {name} must stay")
            if classes.benign and (
                left.isdisjoint(classes.benign) or left.issubset(classes.benign)
            ):
                kind = "benign" if index in classes.benign else "attack"
                raise WrongState(f"{name} is the last {kind} class, and a detector needs one")
            seed = self.store.own_rows["seed"].without([*classes.masked, index])
            if not self._family.can_start_from(seed):
                raise WrongState(
                    f"{name} is the last class of which the coordinator has seed rows; "
                    "`rescind data add` others first"
                )
            asked, sources = self._asked("class", [name]), [class_source(index)]
            return self._file(Request(asked, [name], sources, plan, strict, method=method), [])

    def forget_own(self, rows: bytes, *, repeats: int = 0) -> int:
        """The coordinator's own rows with these digests are deleted at once."""
        with self.store.database.transaction():
            own_rows.delete(self.store, rows, whatever_is_left=bool(repeats))
            sources = self._own_sources()
            asked = self._asked("own", [f"{len(rows) // DIGEST:,} rows"])
            asked, plan = replace(asked, rows=rows), self._plan("own", "auto")
            return self._file(Request(asked, asked.subjects, sources, plan, repeats=repeats), [])

    def erase(
        self, select: Callable[..., Selector], names: Sequence[str], *, method: str, strict: bool
    ) -> int:
        """The coordinator's own flows are deleted at once, unless devices are named.

        `select` is `Selector.of` with its terms.
        """
        store = self.store
        order, stated = order_and_statement(select, store.config.secret, self.entropy(16))
        with store.database.transaction():
            named = [store.member(name) for name in dict.fromkeys(names)]
            for member in named:
                if member.state != "active":
                    raise WrongState(
                        f"{member.name} is {member.state}, so it has nothing to search"
                    )
            asked = self._asked("rows", [member.pseudonym for member in named], selector=stated)
            _require_origins(store, order, asked.subjects)
            own = Found() if named else own_rows.erase(store, order)
            sources = self._own_sources() if own.flows else []
            request = Request(asked, [], sources, [], strict, method=method, order=order)
            request.plan = self._plan_for(request, method)
            request.erased = Erased(own, 0, own=own, deadline=deadline(self.due))
            request.awaits_search = True
            return self._file(request, [])

    def close(self, number: int, names: Sequence[str]) -> int:
        """Give up on these devices of an erasure, or on all that it still awaits."""
        store = self.store
        with store.database.transaction():
            request = store.request(number)
            if request.state == "deployed" or not (request.erased and request.erased.outstanding):
                raise WrongState(f"request {number} is {request.state}, and awaits no device")
            away = erasure.outstanding(store, request)
            for name in dict.fromkeys(names or away):
                if store.member(name).name not in away:
                    raise WrongState(f"request {number} does not await {name}; nothing has changed")
                with store.members.edit(name) as member:
                    member.revoked = True
            if not names:  # a restored fleet may await devices that it does not know
                known = {store.members[name].pseudonym for name in request.awaited}
                erased, strangers = request.erased, set(request.erased.outstanding) - known
                gone = [*erased.gone, *sorted(strangers)]
                request.erased = replace(erased, outstanding=sorted(known), gone=gone)
            if request.awaits_sites and erasure.is_ready(store, request):
                erasure.settle(store, request, self.methods, self.entropy)
            store.requests[number] = request
            return number

    def withdrawal(self, name: str, signed: Signed) -> None:
        """A device repeats its withdrawal until it holds the receipt; only the first counts."""
        store = self.store
        with store.database.transaction():
            member = store.members[name]
            key = member.keys.signing if member.keys else b""
            withdrawal = Withdrawal.verify(signed, key, store.config.fleet.id)
            earlier = [store.requests[number] for number in member.requests]
            if any(request.withdrawal == withdrawal.id for request in earlier):
                return
            # An honest device makes no new ones once it has left.
            left = next((r.number for r in earlier if r.asked.scope == "device"), math.inf)
            counted = (r.state != "deployed" or r.number > left for r in earlier if r.withdrawal)
            if sum(counted) >= _MOST_OPEN_WITHDRAWALS:
                raise Rejected("oversized", "too many open withdrawals")
            author, details = Author(name, "device", "device"), {"scope": withdrawal.scope}
            with store.changes.entry(author, "withdraw", details) as change:
                request = self._withdrawn(member, withdrawal, Consent(key, signed))
                change.request = self._file(request, [member])

    def retry(self, number: int, method: str) -> int:
        """The number of the request that will do it: a new one, if this one is final."""
        with self.store.database.transaction():
            request = self.store.request(number)
            if request.followed_by:
                later = self.store.requests[request.followed_by]
                return self.retry(later.number, method) if later.state == "failed" else later.number
            approximate = bool(request.removal and request.removal.can_be_more_exact)
            if approximate and method == "retrain" and not request.awaits_sites:
                return self._follow_up(request, method, strict=False)
            if approximate and method == "retrain":
                request.begin_stage()
                request.sources = self._ever_removed(request)
            elif request.state != "failed":
                hint = ", but --method retrain makes this removal exact" if approximate else ""
                raise WrongState(
                    f"request {number} is {request.state}; only a failed one is retried{hint}"
                )
            if method != registry.AUTO:
                if request.method == "retrain" != method:
                    raise InvalidInput(
                        f"request {number} asks for an exact removal; leave --method out"
                    )
                self._plan_for(request, method)
                request.method = method
            request.plan = registry.plan_anew(self.methods, self._family, request)
            request.asked = replace(
                request.asked, reference=self.reference or request.asked.reference
            )
            request.move("scheduled")
            self.store.requests[number] = request
            return number

    @property
    def _family(self) -> ModelFamily:
        return family_of(self.store.network)

    def _plan(
        self, scope: Scope, method: str, *, withdrawn: bool = False, compromised: bool = False
    ) -> list[str]:
        return registry.plan(
            self.methods, self._family, scope, method, withdrawn=withdrawn, compromised=compromised
        )

    def _plan_for(self, request: Request, method: str) -> list[str]:
        return registry.plan_for(self.methods, self._family, request, method)

    def _ever_removed(self, request: Request) -> list[str]:
        """Its sources of every stage, and for an erasure those that it could not search."""
        unsearched = erasure.traces(self.store, request) if request.asked.order else ()
        return sorted({*request.earlier_sources, *request.sources, *unsearched})

    def _own_sources(self) -> list[str]:
        """All but the present one."""
        return list(map(own_source, range(self.store.own_rows.generation)))

    def _covering(self, member: Member) -> Request | None:
        """The request by which a device is leaving, or else the strongest by which it has left."""
        requests = (self.store.requests[number] for number in member.requests)
        return max(
            (r for r in requests if r.asked.scope == "device" and member.state in _GONE),
            key=lambda r: (
                not r.removal,
                bool(r.removal and r.removal.strength == "exact"),
                r.number,
            ),
            default=None,
        )

    def _tighten(
        self,
        request: Request,
        method: str,
        plan: list[str],
        *,
        strict: bool,
        compromised: bool = False,
    ) -> int:
        """An attempt that is under way starts again."""
        request.strict |= strict
        request.due = self.due or request.due
        request.asked = replace(request.asked, reference=self.reference or request.asked.reference)
        if compromised:
            request.asked = replace(request.asked, compromised=True)
        if plan == ["retrain"] or (request.state == "failed" and request.method != "retrain"):
            request.plan, request.method = plan, method
        elif request.state == "failed":
            request.plan = registry.plan_anew(self.methods, self._family, request)
        if request.ended:
            request.move("scheduled")
        self.store.requests[request.number] = request
        return request.number

    def _follow_up(self, earlier: Request, method: str, *, strict: bool) -> int:
        """The same data again, to be removed exactly this time."""
        if not (earlier.sources or earlier.plan):
            raise WrongState(
                f"this fleet was restored from before request {earlier.number}; "
                "name the request that repeats it"
            )
        asked, plan = earlier.asked, registry.plan_after_approximate(self._family, method)
        members = list(map(self.store.member, earlier.subjects)) if asked.of_devices else []
        asked = self._asked_again(asked, asked.subjects)
        request = Request(asked, earlier.subjects, self._ever_removed(earlier), plan, strict)
        request.method, request.erased, request.order = "retrain", earlier.erased, earlier.order
        self._note_follow_up(earlier, asked.number)
        return self._file(request, members)

    def _note_follow_up(self, earlier: Request, number: int) -> None:
        with self.store.requests.edit(earlier.number) as stored:
            stored.followed_by = number

    def _all_sources(self, members: list[Member]) -> list[str]:
        """A removed device has no canaries left to number its generations by."""
        gone = [member for member in members if not member.canaries]
        left = (s for s in self.store.ledger.lineage if any(m.is_source(s) for m in gone))
        return sources_of([member for member in members if member.canaries]) + sorted(left)

    def _withdrawn(self, member: Member, withdrawal: Withdrawal, consent: Consent) -> Request:
        asked = self._asked(withdrawal.scope, [member.pseudonym], selector=withdrawal.selector)
        asked = replace(asked, consent=consent, reference=withdrawal.reference)
        request = Request(asked, [member.name], [], [], withdrawal=withdrawal.id)
        request.method = self.withdrawal_method
        if withdrawal.selector:
            affected = asked.subjects if withdrawal.rows else []
            request.erased = Erased(withdrawal.found, 1, affected)
        if withdrawal.rows or not withdrawal.selector:
            request.sources = self._all_sources([member])
        request.plan = registry.plan_anew(self.methods, self._family, request)
        if member.state == "active" and withdrawal.scope == "device":
            member.state = "leaving"
        elif member.state == "active" and request.sources:
            issue_canary(self.store, member, self.entropy)
        return request

    def _asked(
        self,
        scope: Scope,
        subjects: list[str],
        *,
        compromised: bool = False,
        selector: Selector | None = None,
    ) -> DeletionRequest:
        number, salt = self.store.requests.next_number(), self.entropy(16)
        asked = DeletionRequest(number, scope, subjects, now(), salt, compromised)
        return replace(
            asked, role=self.role, reference=self.reference, selector=selector, binding=2
        )

    def _asked_again(self, earlier: DeletionRequest, subjects: list[str]) -> DeletionRequest:
        asked = self._asked(earlier.scope, subjects, selector=earlier.selector)
        return replace(
            asked, consent=earlier.consent, reference=self.reference or earlier.reference
        )

    def _file(self, request: Request, members: list[Member]) -> int:
        request.due = self.due
        request.filed_by = request.subjects[0] if request.withdrawal else self.filed_by
        self.store.requests[request.number] = request
        self.store.log.append(RequestReceived(request.asked.commitment()))
        for member in members:
            member.requests.append(request.number)
            self.store.members[member.name] = member
        return request.number


def _require_more(name: str, earlier: Request, asked: bool) -> None:
    exact = earlier.removal is not None and earlier.removal.strength == "exact"
    if exact or not asked:
        raise WrongState(
            f"{name} is covered by request {earlier.number}; see `rescind requests`"
            + (
                ", or ask for an exact removal with --method retrain"
                if earlier.removal is not None and (not exact)
                else ""
            )
        )


def _require_origins(store: Store, selector: Selector, pseudonyms: list[str]) -> None:
    """A device that awaits an upgrade has yet to say what it knows."""
    holders = [member for member in erasure.covered(store, pseudonyms) if any(member.counts)]
    has_rows = bool(holders) or (
        not pseudonyms and any(store.own_rows[p].labels for p in ALL_PARTS)
    )
    known = {kind for member in holders for kind in member.knows}
    lacking = selector.lacking(known.union([] if pseudonyms else store.origins.known()))
    if lacking and has_rows and not any(member.needs_upgrade for member in holders):
        raise WrongState(
            f"no stored flow has {lacking} to search by, so nothing was queued; add files that "
            "have them again, or remove rows with `rescind-edge withdraw --rows`"
        )
