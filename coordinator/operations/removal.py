"""Commands about deletion requests: file one, follow it, and take its proof."""

import io
import secrets
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from coordinator.incidents import blame
from coordinator.operations.command import (
    Command,
    Context,
    Listing,
    Number,
    Page,
    Queued,
    Spec,
    Word,
    Words,
)
from coordinator.operations.refusals import require_fleet
from coordinator.operations.setup import enforce_bans
from coordinator.operations.uploads import Upload
from coordinator.requests import erasure, own_rows, pipeline
from coordinator.requests.bundles import Extra, bundle
from coordinator.requests.intake import Intake
from coordinator.status import reports
from coordinator.status.reports import RequestReport, SearchReport
from coordinator.store import queries
from coordinator.store.folder import Store
from coordinator.store.records import Request
from coordinator.unlearning.registry import configured
from edge_sdk.common.storage.files import new_folder, write_atomically
from edge_sdk.common.verification import BUNDLED_CERTIFICATE
from protocol.errors import InvalidInput, Unavailable, Unmet, WrongState
from protocol.origins import Calendar
from protocol.receipts.selector import (
    Found,
    Selector,
    checked_reference,
    parse_day,
    reference_warnings,
)


class ShowRequest(Command[RequestReport], frozen=True):
    """Follow a deletion request."""

    spec = Spec("request", "GET /requests/{request}", "viewer", for_groups=True)

    request: Number

    def run(self, context: Context) -> RequestReport:
        return reports.request(context.store, context.store.request(self.request))


class ListRequests(Listing[RequestReport], frozen=True):
    """List the deletion requests."""

    spec = Spec("requests", "GET /requests", "viewer", for_groups=True)

    def run(self, context: Context) -> Page[RequestReport]:
        store, query = context.store, "SELECT key FROM requests ORDER BY key LIMIT ? OFFSET ?"
        numbers = store.database.execute(query, self.limit, self.offset)
        found = [reports.request(store, store.requests[number]) for (number,) in numbers]
        return Page(found, len(store.requests))


class Requesting(Queued[RequestReport], frozen=True):
    def follow(self, work: RequestReport) -> ShowRequest:
        return ShowRequest(work.number)

    def conclude(self, queued: RequestReport, ended: RequestReport) -> RequestReport:
        number = ended.number
        if ended.state == "failed":
            raise Unmet(
                f"request {number} is unmet, and the old model stays ({ended.activity}); "
                f"run `rescind retry {number}` once that is fixed"
            )
        if ended.state == "awaiting" and ended.plan:
            raise Unavailable(
                f"request {number} waits until enough devices are online, and then goes on by "
                "itself. Till then the old model stays; `rescind revoke` any device that is gone "
                "for good"
            )
        return replace(ended, warnings=queued.warnings)


class Deletion(Requesting, frozen=True, kw_only=True):
    reference: Word = ""
    due: Word | None = None
    dry_run: bool = False

    @property
    def is_change(self) -> bool:
        return not self.dry_run

    def intake(self, context: Context) -> Callable[[], int]:
        """The call that checks the request and stores it. Slow reading is done before that."""
        raise NotImplementedError

    def run(self, context: Context) -> RequestReport:
        store = context.store
        with pipeline.receive(store, self.intake(context), dry_run=self.dry_run) as received:
            filed = reports.preview(store, received)
        if not self.dry_run:
            if received.asked.compromised:
                enforce_bans(store)
            return replace(ShowRequest(received.number).run(context), warnings=filed.warnings)
        if not received.awaits_search:
            return filed
        searches = _searches(context, received)
        rows = sum(site.found.flows for site in searches if site.found)
        return replace(filed, searches=searches, rows=rows)


class Forget(Deletion, frozen=True):
    """Remove devices, or a class."""

    spec = Spec(
        "forget",
        "POST /requests/forget",
        logs=("devices", "label", "method", "compromised", "strict"),
        for_groups=True,
    )

    devices: Words = []
    label: Word | None = None
    method: Word = "auto"
    compromised: bool = False
    strict: bool = False

    def intake(self, context: Context) -> Callable[[], int]:
        if bool(self.devices) == (self.label is not None):
            raise InvalidInput("name either a list of devices or one class to forget")
        if self.compromised and self.label is not None:
            raise InvalidInput("only a device can be compromised; leave that out for a class")
        intake = _intake(context, self.reference, self.due)
        if self.label is None:
            ask = partial(intake.forget_devices, self.devices, compromised=self.compromised)
        else:
            ask = partial(intake.forget_class, self.label)
        return partial(ask, method=self.method, strict=self.strict)

    def within(self, shown: Store) -> Command[RequestReport]:
        if self.label is not None:
            require_fleet("this token")
        return super().within(shown)


class Erase(Deletion, frozen=True):
    """Erase the flows of some addresses, or of a period."""

    spec = Spec(
        "erase",
        "POST /requests/erase",
        logs=("since", "until", "devices", "keep_out", "method", "strict"),
        for_groups=True,
    )

    addresses: Words = []
    since: Word | None = None
    until: Word | None = None
    devices: Words = []
    keep_out: bool = False
    time_zone: Word | None = None
    method: Word = "auto"
    strict: bool = False

    def intake(self, context: Context) -> Callable[[], int]:
        select = partial(
            Selector.of,
            addresses=self.addresses,
            since=self.since,
            until=self.until,
            keep_out=self.keep_out,
            calendar=Calendar.of(self.time_zone),
        )
        erase = _intake(context, self.reference, self.due).erase
        return partial(erase, select, self.devices, method=self.method, strict=self.strict)

    def within(self, shown: Store) -> Command[RequestReport]:
        super().within(shown)
        everyone = [member.name for member in shown.members.values() if member.state == "active"]
        if not (devices := self.devices or everyone):
            raise WrongState("there is no site in your groups, so there is nothing to search")
        return replace(self, devices=devices)

    def run(self, context: Context) -> RequestReport:
        filed, warnings = super().run(context), reference_warnings(self.reference, self.addresses)
        return replace(filed, warnings=filed.warnings + warnings)


class RemoveRows(Deletion, frozen=True):
    """Remove rows of the coordinator's own."""

    spec = Spec("remove_rows", "POST /requests/remove-rows", logs=())

    source: Upload

    def intake(self, context: Context) -> Callable[[], int]:
        intake = _intake(context, self.reference, self.due)
        with self.source.as_source() as source:
            return partial(intake.forget_own, own_rows.digests_in(context.store, source))


class Retry(Requesting, frozen=True):
    """Try a failed request again, or make an approximate one exact."""

    spec = Spec("retry", "POST /requests/retry", logs=("method",), for_groups=True)

    request: Number
    method: Word = "auto"
    reference: Word = ""

    def run(self, context: Context) -> RequestReport:
        number = _intake(context, self.reference).retry(self.request, self.method)
        return ShowRequest(number).run(context)


class Close(Requesting, frozen=True):
    """Give up on the sites that an erasure awaits."""

    spec = Spec("close_request", "POST /requests/close", logs=("devices",), for_groups=True)

    request: Number
    devices: Words = []

    def run(self, context: Context) -> RequestReport:
        _intake(context).close(self.request, self.devices)
        enforce_bans(context.store)
        return ShowRequest(self.request).run(context)


class Receipt(Command[bytes], frozen=True):
    """A request's latest signed receipt."""

    spec = Spec(
        "receipt",
        "GET /requests/{request}/receipt",
        "viewer",
        download=("application/json", "request-{request}.json"),
        for_groups=True,
    )

    request: Number

    def run(self, context: Context) -> bytes:
        if not (latest := (record := context.store.request(self.request)).latest):
            raise WrongState(f"request {self.request} is {record.state}, and has no receipt yet")
        return latest.receipt


class Certificate(Command[bytes], frozen=True):
    """A request's latest receipt, in plain words."""

    spec = Spec(
        "certificate",
        "GET /requests/{request}/certificate",
        "viewer",
        download=("text/html", "certificate-{request}.html"),
        for_groups=True,
    )

    request: Number

    def run(self, context: Context) -> bytes:
        files = bundle(context.store, self.request, "nothing", context.author.groups)
        return files[BUNDLED_CERTIFICATE]


class Export(Command[bytes], frozen=True):
    """A request's bundle, with the model if asked."""

    spec = Spec(
        "export",
        "GET /requests/{request}/bundle",
        "viewer",
        download=("application/zip", "request-{request}.zip"),
        for_groups=True,
    )

    request: Number
    with_model: bool = False

    def run(self, context: Context) -> bytes:
        if self.with_model:
            return _zipped(context, self.request, "model")
        is_viewer = context.author.role == "viewer"
        return _zipped(context, self.request, "nothing" if is_viewer else "opening")


class ExportAudit(Command[bytes], frozen=True):
    """A request's bundle with the model and every site's counts, from which it is recomputed."""

    spec = Spec(
        "export_audit",
        "POST /requests/audit",
        logs=("request",),
        download=("application/zip", "request-{request}-audit.zip"),
        is_secret=True,
    )
    request: Number

    def run(self, context: Context) -> bytes:
        return _zipped(context, self.request, "inputs")


def _zipped(context: Context, request: int, extra: Extra) -> bytes:
    files = bundle(context.store, request, extra, context.author.groups)
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in sorted(files):
            archive.writestr(f"request-{request}/{name}", files[name])
    return packed.getvalue()


def unpack_bundle(packed: bytes, folder: Path) -> None:
    with new_folder(folder) as staging, zipfile.ZipFile(io.BytesIO(packed)) as archive:
        for name in archive.namelist():
            write_atomically(staging / Path(name).name, archive.read(name))


def _intake(context: Context, reference: str = "", due: str | None = None) -> Intake:
    return Intake(
        context.store,
        secrets.token_bytes,
        methods=configured(own=context.methods),
        role=context.author.role,
        filed_by=context.author.name,
        reference=checked_reference(reference),
        due=None if due is None else parse_day(due),
    )


def _searches(context: Context, request: Request) -> list[SearchReport]:
    """While nobody serves, no device can be asked."""
    members, found = erasure.covered(context.store, request.asked.subjects), {}
    if request.order and context.is_served:
        names = [member.name for member in members if not member.revoked]
        found = context.ask_devices(queries.Count(request.order, names)).found
    searches = reports.searches(context.store, members, found)
    if request.erased and request.erased.own != Found():
        searches.append(SearchReport(blame.OWN_ROWS, request.erased.own))
    return searches
