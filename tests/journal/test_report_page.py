"""Reading journals, as they are and as accidents leave them, and the page that comes out."""

import json
import os
import re
from pathlib import Path

import pytest

from reef_azbatch import Settings
from reef_azbatch.errors import BadInput
from reef_azbatch.journal.page import render
from reef_azbatch.journal.reader import find_journal, read_journal
from reef_azbatch.journal.records import SUFFIX
from reef_azbatch.journal.usage import measure

# From a real run. Never write it again: every later version must go on reading it.
VERSION_1 = Path(__file__).with_name(f"version-1{SUFFIX}")
TEXT = VERSION_1.read_text()


def read(content):
    Path("journal").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_journal(Path("journal"))


def made_of(*records, **header):
    first = json.loads(TEXT.partition("\n")[0]) | header
    rest = ({"t": t, "event": event, **fields} for t, event, fields in records)
    return read("".join(json.dumps(record) + "\n" for record in (first, *rest)))


def test_version_1_is_read():
    run = read_journal(VERSION_1)
    assert (run.closed, run.damaged_lines, len(run.containers)) == (True, 0, 16)
    assert {failure.title for failure in run.failures} == {
        "python exited with code 1",
        "Container lost (preempted)",
    }
    page = render(run)
    assert "ZeroDivisionError" in page
    assert not re.search(r"\b(src|href)=|url\(|@import", page)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_journal_saved_again_on_windows_reads_the_same(encoding):
    assert read(TEXT.replace("\n", "\r\n").encode(encoding)) == read_journal(VERSION_1)


def test_blank_lines_are_passed_over_even_at_the_top():
    assert read("\n \n" + TEXT.replace("\n", "\n\n")) == read_journal(VERSION_1)


def test_a_journal_is_read_from_a_pipe():
    reading, writing = os.pipe()
    with open(reading, "rb"):
        with open(writing, "w") as pipe:
            pipe.write(TEXT[:2000])
        assert read_journal(Path(f"/dev/fd/{reading}")) == read(TEXT[:2000])


def test_a_journal_opens_wherever_it_is_cut():
    for length in range(TEXT.index("\n"), len(TEXT) - 2, 997):
        run = read(TEXT[:length])
        assert "no proper end" in render(run)
        assert not run.damaged_lines


def test_damaged_lines_are_counted_and_unknown_kinds_passed_over():
    header, _, rest = TEXT.partition("\n")
    junk = ["\0\0", "[]", '{"t":NaN,"event":"totals"}', '{"t":0,"event":"lost"}', '{"t":0,"event":"new"}']
    assert "4 damaged lines" in render(read("\n".join([header, *junk, rest])))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        (b"\x89PNG\xff\x00", "is not a journal"),
        ('{"format": 1}\n', "is not a journal"),
        ('{"journal": "reef-azbatch", "format": 1}\n', "is damaged"),
        ('{"journal": "reef-azbatch", "format": 2}\n', "format 2.*Upgrade"),
        pytest.param(TEXT + TEXT, "several journals", id="joined"),
    ],
)
def test_other_files_are_refused_with_the_cause(content, words):
    with pytest.raises(BadInput, match=words):
        read(content)


def test_every_text_is_escaped():
    bad = "</script><img x>"
    run = made_of(
        (0, "requested", {"containers": [bad], "slots": 1}),
        (1, "waiting", {"count": 1, "reason": bad, "trouble": True, "message": bad}),
        (2, "allocated", {"container": bad, "node": bad, "spot": True}),
        (3, "failed", dict.fromkeys(["container", "process", "program", "message", "detail"], bad)),
        (4, "lost", dict.fromkeys(["container", "cause", "message"], bad)),
        (5, "ended", {"error": bad}),
        owned=False,
        **dict.fromkeys(["job", "program", "pool", "vm_size", "head"], bad),
    )
    assert not run.damaged_lines
    assert "<img" not in render(run)


def test_stderr_is_shown_without_its_colour_codes():
    failure = dict.fromkeys(["container", "process", "program", "message"], "a")
    run = made_of((0, "failed", failure | {"detail": "\x1b[1;31merror\x1b[0m: no\x1b[K"}))
    assert "<pre>error: no</pre>" in render(run)


def test_a_container_that_never_came_has_the_word_that_the_filter_offers():
    run = made_of(
        (0, "requested", {"containers": ["a"], "slots": 1}),
        (5, "allocation_failed", {"container": "a", "message": ""}),
    )
    assert '"outcome":"lost (never allocated)"' in render(run)


@pytest.mark.parametrize(
    ("owned", "spot", "dedicated", "words"),
    [(True, 70, 100, "empty or not"), (False, 40, 95, "only the time")],
)
def test_node_hours_count_what_the_driver_can_know(owned, spot, dedicated, words):
    listings = [(10, "nodes", {"up": {"n": True}, "down": []}), (80, "nodes", {"up": {}, "down": ["n"]})]
    records = [
        (0, "requested", {"containers": ["a", "b"], "slots": 1}),
        (5, "head", {"node": "g"}),
        (20, "allocated", {"container": "a", "node": "n", "spot": True}),
        (30, "allocated", {"container": "b", "node": "n", "spot": True}),
        (50, "released", {"container": "a", "idle": False}),
        (60, "released", {"container": "b", "idle": False}),
        (100, "ended", {"error": None}),
        *(listings if owned else []),
    ]
    run = made_of(*sorted(records, key=lambda record: record[0]), owned=owned, head="gateway")
    assert (measure(run).spot, measure(run).dedicated) == (spot, dedicated)
    assert words in render(run)


def test_a_gangs_member_keeps_its_timeline_under_a_new_id():
    run = made_of(
        (0, "requested", {"containers": ["a"], "slots": 1}),
        (5, "renamed", {"container": "b", "was": "a"}),
        (5, "allocated", {"container": "b", "node": "n", "spot": True}),
    )
    assert [(one.id, one.phases(9)) for one in run.containers.values()] == [("b", (0, 5, 5, 9))]


def test_a_journal_is_found_by_age_job_or_path(tmp_path):
    settings = Settings(journal=tmp_path / "journals")
    with pytest.raises(BadInput, match="no journal"):
        find_journal(None, settings)
    old, new = (settings.journal / f"{job}{SUFFIX}" for job in "ab")
    fetched = Path(f"reef-results/c/reef-journal/c{SUFFIX}")
    for path in (old, new, fetched):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    os.utime(old, (1, 1))

    names = (None, "a", str(old), "c", "reef-results/c")
    assert [find_journal(name, settings) for name in names] == [new, old, old, fetched, fetched]
    with pytest.raises(BadInput, match="neither a file nor a job"):
        find_journal("d", settings)


def test_a_journal_that_goes_during_the_search_is_passed_over(tmp_path):
    (tmp_path / f"a{SUFFIX}").touch()
    (tmp_path / f"b{SUFFIX}").symlink_to("gone")
    assert find_journal(None, Settings(journal=tmp_path)).name == f"a{SUFFIX}"
