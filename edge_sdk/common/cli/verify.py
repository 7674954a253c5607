"""The `verify` command, which both programs offer."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from edge_sdk.common.certificate import certificate
from edge_sdk.common.cli.options import HERE, AsJson, path_argument, path_option
from edge_sdk.common.cli.shell import say, say_json
from edge_sdk.common.storage.layout import KEY_FILE
from edge_sdk.common.verification import Assurance, Verification, verify
from protocol.errors import NotFound, Unmet
from protocol.receipts.statement import Removal, sum_up

_MOST_NAMED = 20


def verify_command(folder_variable: str) -> Callable[..., None]:
    def command(
        receipt: Annotated[
            Path, path_argument("RECEIPT", "Its file, or the bundle as a folder or zip.")
        ],
        key: Annotated[Path | None, path_option(help="The coordinator's public key.")] = None,
        model: Annotated[
            Path | None, path_option(help="Repeat the canary test on this model file.")
        ] = None,
        strict: Annotated[
            bool, Option("--strict", help="Fail unless forgetting was shown.")
        ] = False,
        address: Annotated[
            str | None, Option(metavar="IP", help="Fail unless it is about this address.")
        ] = None,
        opening: Annotated[
            str | None, Option(metavar="HEX", help="For --address, unless the bundle has it.")
        ] = None,
        recompute: Annotated[
            bool, Option("--recompute", help="Solve an audit bundle's model again from its inputs.")
        ] = False,
        as_page: Annotated[
            bool, Option("--certificate", help="Print it in plain words, as a page of HTML.")
        ] = False,
        folder: Annotated[
            Path,
            path_option(
                "--dir", envvar=folder_variable, help="Without --key, use the key in this folder."
            ),
        ] = HERE,
        as_json: AsJson = False,
    ) -> None:
        """Check a receipt, or a bundle from `rescind export`, offline."""
        if key is None and not (folder / KEY_FILE).is_file():
            raise NotFound(f"there is no {KEY_FILE} in {folder}; name the key with --key")
        verification = verify(
            receipt,
            key or folder / KEY_FILE,
            model,
            address=address,
            opening=opening,
            recompute=recompute,
        )
        if as_page:
            typer.echo(certificate(verification.removal, verification.assurance).encode(), nl=False)
        else:
            (say_json if as_json else _describe)(verification)
        if address is not None:
            say(f"About {address}: yes", aside=as_json or as_page)
        if strict and not verification.removal.is_complete:
            raise Unmet(
                f"the receipt is authentic, but the request is {sum_up(verification.removal)}"
            )
        if strict and not verification.forgetting_shown:
            raise Unmet("the receipt is authentic, but forgetting was not shown")

    return command


def describe_removal(removal: Removal) -> None:
    request = removal.request
    subjects = ", ".join(request.subjects)
    if selector := request.selector:
        say(f"Request {request.number}: flows {selector.describe()}, at {subjects or 'every site'}")
    else:
        say(f"Request {request.number}: {request.scope} {subjects}")
    if request.reference:
        say(f"Reference: {request.reference}")
    if request.role:
        say(f"Asked by: {request.role}")
    for attempt in removal.escalations:
        say(f"Not by {attempt.method}: {attempt.refusal}")
    say(f"Method: {removal.method} ({removal.strength})")
    say(f"Model: {removal.before.version} -> {removal.after.version} ({removal.after.digest[:16]})")
    for check in removal.checks:
        say(f"  {check.name}: {check.verdict}. {check.summary}")
    for note in removal.notes:
        say(f"Note: {note}")
    if removal.stage > 1 or not removal.is_final:
        say(
            f"Receipt {removal.stage} of this request: {'final' if removal.is_final else 'interim'}"
        )
    if removal.unconfirmed:
        say(f"Had not confirmed the wipe at signing: {_named(removal.unconfirmed)}")


def _describe(verification: Verification) -> None:
    removal, shown = verification.removal, verification.forgetting_shown
    describe_removal(removal)
    if verification.outstanding is not None:
        say(f"Wipes still outstanding at export: {_named(verification.outstanding) or 'none'}")
    for retest in verification.retests:
        verdict = "passed" if retest.passed else "failed"
        say(f"Canary test repeated for {retest.device}: {verdict}, z = {retest.z:.2f}")
    _describe_assurance(verification.assurance)
    say("Authentic: yes")
    is_plain = removal.is_complete and removal.strength != "suppressed"
    caveat = "" if is_plain else f" ({sum_up(removal)})"
    say(f"Forgetting shown: {'yes' if shown else 'no'}{caveat}")


def _describe_assurance(assurance: Assurance) -> None:
    found = assurance.recomputed
    if not (found or assurance.witnesses):
        say("Proof: attested only, by the coordinator's own word")
    else:
        say("Attested: by the coordinator")
        say(f"Witnessed: by {assurance.witnesses:,} gateway(s)")
        say(
            f"Recomputed: {f'model {found.model}, within {found.tolerance:.1g}' if found else 'no'}"
        )
    if assurance.restores:
        say(f"The log has branched {assurance.restores} time(s) since, by restores from backups")
    if not found:
        return
    counted = {
        "device(s) signed its inputs": found.devices,
        "of them have cosigned the list of inputs": assurance.input_witnesses,
        "rows are the coordinator's own, and rest on its word": found.own_rows,
        "device(s) were asked to count, and are removed, paused or left out": found.left_out,
        "input(s) are older than the counts that were last asked for": found.outdated,
        "input(s) are under a key from before a re-imaging": found.inherited,
        f"class(es) were not solved for: {_named(found.excluded)}": len(found.excluded),
    }
    for text in (f"  {count:,} {text}" for text, count in counted.items() if count):
        say(text)


def _named(devices: list[str]) -> str:
    more = len(devices[_MOST_NAMED:])
    return ", ".join(devices[:_MOST_NAMED]) + (f" and {more:,} more" if more else "")
