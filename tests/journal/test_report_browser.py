"""The timeline's zoom, pointer and filter, in Chromium, in a network namespace that reaches nothing."""

import html
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from reef_azbatch.journal.page import render
from reef_azbatch.journal.reader import read_journal

pytestmark = pytest.mark.slow
ISOLATE = ["unshare", "--map-root-user", "--net"]
# It is root in the namespace, and as root Chromium does not start with its sandbox.
OPTIONS = """--headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-sync
--disable-background-networking --disable-component-update --window-size=1280,800 --dump-dom"""
JOURNAL = Path(__file__).with_name("version-1.journal.jsonl")

# Each action returns what the page then shows. Rows are 20 pixels high, and the first starts at 116.
ACTIONS = """
const get = (id) => document.getElementById(id), chart = get("chart"), pen = chart.getContext("2d");
let words = [], clipped = [];
pen.fillText = (text, x) => {
  words.push(text);
  if (pen.textAlign === "left" && x + pen.measureText(text).width > chart.clientWidth) clipped.push(text);
};
const after = (action) => (...values) => {
  [words, clipped] = [[], []];
  action(...values);
  const rows = words.filter((word) => /^c\\d/.test(word)), times = words.filter((word) => / s$/.test(word));
  return { rows, times, clipped, tip: get("tip").hidden ? null : get("tip").textContent };
};
const send = (type, x, y, button = 0) => {
  const { left, top } = chart.getBoundingClientRect();
  chart.dispatchEvent(new PointerEvent(type, { clientX: left + x, clientY: top + y, button, pointerId: 1 }));
};
const point = after((x, y) => send("pointermove", x, y));
const press = after((x, y, button) => send("pointerdown", x, y, button));
const drag = after((x, y, toX, toY) => {
  send("pointerdown", x, y);
  send("pointermove", toX, toY);
  send("pointerup", toX, toY);
});
const filter = after((text) => {
  get("filter").value = text;
  get("filter").dispatchEvent(new Event("input"));
});
const reset = after(() => get("reset").click());
"""


@pytest.fixture
def browse(tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs Chromium")
    if not shutil.which("unshare") or subprocess.run([*ISOLATE, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a network namespace")

    def perform(*actions, run=None):
        # The page's policy admits no script but its own.
        page = re.sub(r"<meta http-equiv[^>]*>", "", render(run or read_journal(JOURNAL)))
        script = f"<script>{ACTIONS} document.title = JSON.stringify([{', '.join(actions)}]);</script>"
        file = tmp_path / "page.html"
        file.write_text(page.replace("</body>", script + "</body>"), encoding="utf-8")
        command = [*ISOLATE, chromium, *OPTIONS.split(), f"--user-data-dir={tmp_path}/profile", file.as_uri()]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
        return json.loads(html.unescape(re.search(r"<title>(.*?)</title>", done.stdout)[1]))

    return perform


def test_a_box_zooms_to_its_rows_and_times_until_all_are_shown(browse):
    zoomed, whole, backwards = browse("drag(300, 140, 700, 185)", "reset()", "drag(700, 185, 300, 140)")

    assert zoomed == backwards
    assert zoomed["rows"] == ["c2", "c3", "c4"]
    assert (zoomed["times"][0], zoomed["times"][-1]) == ("6 s", "13 s")
    assert zoomed["clipped"] == []  # These three are lost just before the right edge.
    assert (len(whole["rows"]), whole["times"][0]) == (16, "0 s")


def test_pointing_describes_a_row_even_after_a_context_menu(browse):
    # The menu takes the button's release, so the page never hears of it.
    row, above, _, later = browse("point(600, 146)", "point(600, 40)", "press(9, 9, 2)", "point(600, 146)")

    assert re.fullmatch(r"c2 on .*\nwaiting 3.292 s, .*\nbusy .*\n13.578 s: lost \(preempted\)", row["tip"])
    assert above["tip"] is None
    assert later == row


def test_the_filter_takes_a_container_a_node_or_an_outcome(browse):
    node = read_journal(JOURNAL).containers["c1"].node

    found = browse(*(f"filter({text!r})" for text in (" C1", node[:12], "lost", "nothing")))

    evicted = ["c1", "c2", "c3", "c4"]
    assert [shown["rows"] for shown in found] == [["c1"], evicted, evicted, []]


def test_the_axis_of_a_long_run_repeats_no_time_at_the_closest_zoom(browse):
    run = read_journal(JOURNAL)
    run.end = 3600

    views = browse(*["drag(500, 30, 600, 30)"] * 7, run=run)

    assert "min" in views[-1]["times"][0]
    assert all(len(set(view["times"])) == len(view["times"]) for view in views)
