"""What the manual points at exists: pages, headings, source files, functions and commands."""

import ast
import re
from pathlib import Path

import pytest
from typer.main import get_command

from coordinator.cli.commands import rescind
from edge_sdk.cli import rescind_edge

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PACKAGES = ("benchmarks", "coordinator", "edge_sdk", "protocol")
FOLDERS = (*PACKAGES, ".ci", "deploy", "docs", "examples", "tests")
PROGRAMS = {"rescind": get_command(rescind), "rescind-edge": get_command(rescind_edge)}

FENCED = re.compile(r"^ *```.*?^ *```", re.DOTALL | re.MULTILINE)
LINK = re.compile(r'\]\(([^)\s]+)\)|src="([^"]+)"')
SOURCE = re.compile(rf"(?<![\w./-])((?:{'|'.join(FOLDERS)})/[\w./-]*)(?:::([\w.]+))?")
COMMAND = re.compile(r"(?:`|^|\$ |\$ sudo )(rescind(?:-edge)?) ([^`|&>\n]+)", re.MULTILINE)

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return FENCED.sub("", page.read_text())


def links(page):
    """The file and the anchor of each relative one."""
    for target in map("".join, LINK.findall(prose(page))):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def definitions(body, prefix=""):
    for node in body:
        match node:
            case ast.ClassDef(name=name):
                yield prefix + name
                yield from definitions(node.body, f"{prefix}{name}.")
            case (
                ast.FunctionDef(name=name)
                | ast.Assign(targets=[ast.Name(id=name)])
                | ast.AnnAssign(target=ast.Name(id=name))
            ):
                yield prefix + name


def is_defined(path, name):
    file = ROOT / path.rstrip(".")
    return file.exists() and (not name or name in definitions(ast.parse(file.read_text()).body))


def is_offered(program, words):
    command = PROGRAMS[program]
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        if (command := command.commands.get(words.pop(0))) is None:
            return False
    options = {"--help", *(flag for p in command.params for flag in p.opts + p.secondary_opts)}
    return options.issuperset(re.findall(r"--[a-z][a-z-]*", " ".join(words)))


@every_page
def test_links_lead_to_a_file_and_a_heading(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


@every_page
def test_the_source_that_a_page_names_exists(page):
    assert [named for named in SOURCE.findall(page.read_text()) if not is_defined(*named)] == []


@every_page
def test_the_commands_and_options_that_a_page_shows_exist(page):
    shown = COMMAND.findall(page.read_text())
    assert [
        (program, rest) for program, rest in shown if not is_offered(program, rest.split())
    ] == []


def test_every_command_is_listed():
    listed = set(re.findall(r"`([a-z-]+)`", prose(ROOT / "docs/commands.md")))
    assert {name for program in PROGRAMS.values() for name in program.commands} - listed == set()


def test_every_page_and_picture_is_linked_to():
    linked = {file for page in PAGES for file, _ in links(page) if file != page}
    assert {file for file in (ROOT / "docs").rglob("*") if file.is_file()} - linked == set()


def test_the_pages_that_the_source_names_exist():
    sources = (file.read_text() for package in PACKAGES for file in (ROOT / package).rglob("*.py"))
    named = {page for source in sources for page in re.findall(r"docs/[\w/-]+\.md", source)}
    assert {page for page in named if not (ROOT / page).is_file()} == set()
