"""What `reef-azbatch report` refuses, and what it says."""

import shutil
from pathlib import Path

import pytest
from driving import cli

from reef_azbatch.journal.reader import read_journal
from reef_azbatch.journal.records import SUFFIX

VERSION_1 = Path(__file__).with_name(f"version-1{SUFFIX}")


@pytest.mark.parametrize("output", ["mine.txt", f"other{SUFFIX}"])
def test_the_page_never_replaces_a_journal(output):
    for name in ("mine.txt", output):
        shutil.copy(VERSION_1, name)
    assert cli("report", "mine.txt", "-o", output).returncode == 2
    assert Path(output).read_bytes() == VERSION_1.read_bytes()


@pytest.mark.parametrize("before", [[], [str(VERSION_1), "-o"]])
def test_a_path_that_the_system_refuses_costs_one_line(before):
    result = cli("report", *before, "x" * 300)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)


def test_a_jobs_other_journals_are_named():
    job = read_journal(VERSION_1).job
    for name in (job, f"{job}.2", "another"):
        shutil.copy(VERSION_1, f"{name}{SUFFIX}")
    assert cli("report", f"{job}{SUFFIX}").stderr.endswith(f"other journals: {job}.2{SUFFIX}\n")
