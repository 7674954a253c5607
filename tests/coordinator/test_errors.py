"""A caller can tell errors apart by their type."""

import ast
from pathlib import Path

import pytest

import protocol
from coordinator import Coordinator
from tests.coordinator.probes import operator


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        (lambda fleet: fleet.train(rounds=0), protocol.InvalidInput),
        (lambda fleet: fleet.forget(devices=["nobody"]), protocol.NotFound),
        (lambda fleet: fleet.forget(label="nothing"), protocol.NotFound),
        (lambda fleet: fleet.enroll("d0"), protocol.WrongState),
        (lambda fleet: fleet.train(), protocol.Unavailable),
    ],
)
def test_a_refusal_has_the_type_of_its_cause(fleet, call, kind):
    with pytest.raises(kind) as refused:
        call(operator(fleet))
    assert isinstance(refused.value, protocol.RescindError)


def test_a_folder_that_is_no_database_is_damaged(tmp_path):
    (tmp_path / "fleet.db").write_text("no database" * 100)
    with pytest.raises(protocol.Damaged):
        Coordinator(tmp_path)


def test_no_error_is_raised_without_a_type():
    root = Path(protocol.__file__).parents[1]
    untyped = [
        f"{path.relative_to(root)}:{node.lineno}"
        for package in ("protocol", "edge_sdk", "coordinator")
        for path in (root / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "RescindError"
    ]
    assert untyped == []
