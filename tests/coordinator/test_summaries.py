"""Commands and the report say what a receipt says, and promise no more than will be done."""

import re
import shutil

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from benchmarks.simulator import Simulator
from coordinator import Coordinator
from coordinator.cli import removal
from coordinator.cli.commands import rescind
from coordinator.demo import outcome
from protocol.receipts.statement import Check, sum_up


@pytest.fixture(scope="module")
def suppressed(templates, tmp_path_factory):
    """A fleet's folder, after a removal that only changed the model's answers."""
    fleet = Simulator.copy_of(templates / "trained", tmp_path_factory.mktemp("said") / "copy", 1)
    fleet.stop("d3")
    assert fleet.forget_class("Scan", method="feddam").removal.strength == "suppressed"
    fleet.close()
    return fleet.store.folder


def said(*arguments):
    result = CliRunner().invoke(rescind, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.output


def page_of(folder, tmp_path):
    Coordinator(folder).report(tmp_path / "report.html")
    return (tmp_path / "report.html").read_text()


def test_a_suppressed_removal_is_called_so_wherever_it_is_summed_up(suppressed, tmp_path, capsys):
    (request,) = Coordinator(suppressed).requests()
    page, shown = page_of(suppressed, tmp_path), request.removal.forgetting_shown
    removal.describe(request)
    proof = outcome.Proof(
        "file", "Scan", "feddam", shown, [], "suppressed", sum_up(request.removal), False
    )
    outcome.describe(outcome.Outcome("", "", "", "Scan", [], [proof], [], 0))
    printed = capsys.readouterr().out

    summaries = [
        said("verify", request.receipt, "--dir", suppressed).splitlines()[-1],
        said("requests", "--dir", suppressed),
        re.search("Result: .*", printed)[0],
        re.search("is authentic.*", printed)[0],
        re.search('class="lead">[^<]*', page)[0],
        re.search('<article.*?class="badge unsure">([^<]*)', page, re.DOTALL)[1].lower(),
    ]

    assert [each for each in summaries if "suppressed, forgetting" not in each] == []


def test_verify_and_devices_name_who_has_not_confirmed(suppressed, tmp_path):
    Coordinator(suppressed).export(1, tmp_path / "bundle")
    absent = Coordinator(suppressed).devices()[3].pseudonym

    verified = said("verify", tmp_path / "bundle", "--dir", suppressed)

    assert f"at signing: {absent}\nWipes still outstanding at export: {absent}\n" in verified
    assert re.findall(r"(d\d).*the latest model", said("devices", "--dir", suppressed)) == ["d3"]


@pytest.mark.parametrize(
    ("figures", "rows"),
    [
        ({}, []),
        (
            {"macro_f1_before": 100.0, "macro_f1_after": 65.0},
            [("Macro-F1", "100.0", "65.0")],
        ),
        (
            {"detected_before": 96.0, "detected_after": 88.0}
            | {"false_alarms_before": 5.0, "false_alarms_after": 13.0},
            [("Attacks detected", "96.0%", "88.0%"), ("False alarms", "5.0%", "13.0%")],
        ),
    ],
)
def test_the_table_beside_a_removal_shows_the_utility_checks_figures(
    suppressed, tmp_path, figures, rows
):
    folder = shutil.copytree(suppressed, tmp_path / "fleet")
    with Coordinator(folder)._context.store.requests.edit(1) as request:
        check = Check("utility", "inconclusive", "Too few rows.", figures)
        request.removal = replace(request.removal, checks=[check])

    article = re.search("<article.*?<details>", page_of(folder, tmp_path), re.DOTALL)[0]

    cell = r'\s*<td class="number">(.*?)</td>'
    assert re.findall(f'<th scope="row">(.*?)</th>{cell}{cell}', article)[1:] == rows
    assert "Unclear" in article


def test_a_dry_run_says_what_would_happen_and_whom_no_order_reaches(suppressed, tmp_path):
    folder = shutil.copytree(suppressed, tmp_path / "fleet")
    Coordinator(folder).revoke("d1")

    def preview(*arguments):
        return said("forget", *arguments, "--dry-run", "--dir", folder)

    mixed, compromised = preview("--device", "d0", "d1"), preview("--device", "d0", "--compromised")

    assert ". d0 would be ordered to wipe" in mixed
    assert "would stay on d1 " in mixed
    assert "would stay on d0 " in compromised
    assert "ordered" not in compromised
    assert "would leave the model" in preview("--class", Coordinator(folder).status().classes[-1])
