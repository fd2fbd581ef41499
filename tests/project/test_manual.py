"""The manual's links lead somewhere, and its API reference is whole."""

import importlib
import inspect
import re

import pytest
from driving import PROJECT

import reef_azbatch
from reef_azbatch.cli.main import commands

PAGES = [PROJECT / "README.md", PROJECT / "CONTRIBUTING.md", *sorted(PROJECT.glob("docs/*.md"))]
API = (PROJECT / "docs/api.md").read_text()
SECTIONS = dict(re.findall(r"^## `?([\w.]+)`?\n(.*?)(?=^## |\Z)", API, re.DOTALL | re.MULTILINE))
INTEGRATIONS = [
    f"reef_azbatch.integrations.{file.parent.name}"
    for file in sorted(PROJECT.glob("reef_azbatch/integrations/*/__init__.py"))
]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def entries(section):
    """The names in the first column of each table, and at the start of each list item."""
    starts = re.findall(r"^(?:\| [^|]*| *- `\w+`)", SECTIONS[section], re.MULTILINE)
    return set(re.findall(r"`(\w+)(?:[( ][^`]*)?`", "\n".join(starts)))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    def leads(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not leads(link)] == []


def test_the_readme_links_every_page():
    assert set(PAGES[1:]) <= {PROJECT / link.partition("#")[0] for link in links(PAGES[0])}


@pytest.mark.parametrize("name", ["reef_azbatch", "reef_azbatch.jobs", "reef_azbatch.testing", *INTEGRATIONS])
def test_the_reference_has_each_public_name_with_its_real_arguments_and_members(name):
    module = importlib.import_module(name)
    assert entries(name) == set(module.__all__)

    for entry, arguments in re.findall(r"^\| `(\w+)\(([^`]*)\)`", SECTIONS[name], re.MULTILINE):
        listed = re.findall(r"(?:^|, )\**(\w+)", arguments.replace("SHAPE", "cores, memory, gpus"))
        real = inspect.signature(getattr(module, entry)).parameters
        assert entry == "Settings" or set(listed) <= set(real), entry
    for entry, members in re.findall(r"^\| `(\w+)[^|]*\|[^|]*\| (`[^|]*)\|$", SECTIONS[name], re.MULTILINE):
        kind = getattr(module, entry)
        for member in re.findall(r"`(\w+)`", members):
            declared = hasattr(kind, member) or member in inspect.get_annotations(kind)
            assert declared or re.search(rf"self\.{member}\b", inspect.getsource(kind)), (entry, member)


def test_the_reference_has_each_command():
    assert entries("Commands") == set(commands.commands)


def test_the_reference_has_the_real_hierarchy_of_exceptions():
    ancestors = [Exception]
    for indent, name in re.findall(r"^( *)- `(\w+)`", API, re.MULTILINE):
        ancestors[len(indent) // 2 + 1 :] = [getattr(reef_azbatch, name)]
        assert ancestors[-1].__bases__[0] is ancestors[-2]


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_source_files_that_a_page_names_exist(page):
    names = re.findall(r"`([\w/]+\.py)`", (PROJECT / page).read_text())

    assert names
    assert [name for name in names if not any(PROJECT.glob(f"reef_azbatch/**/{name}"))] == []
