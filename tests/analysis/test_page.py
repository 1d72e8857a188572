"""The page in a real browser: Chromium or Chrome, from PATH or $JAXRT_BROWSER."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from jaxrt.analysis.report.records import Bars, Layer, Output, Report

BROWSER = os.environ.get("JAXRT_BROWSER") or next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
MARKUP = '</script><b id="injected">$style</b><!-- & "é"'
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --dump-dom"
)
# Runs after the page's own script, acts as a reader would, and leaves what it saw in the document.
READER = """<script>
const all = (selector) => [...document.querySelectorAll(selector)];
const names = () => all("#layers tbody tr").filter((r) => r.offsetHeight).map((r) => r.cells[0].textContent);
const click = (selector, text) => all(selector).find((node) => node.textContent === text).click();
const seen = { initial: names(), cards: all("figure").length, dots: all("#depth circle.alone").length };
click("#layers th button", "Clipped");
seen.ascending = names();
click("#layers th button", "Clipped");
seen.descending = names();
click("#layers td button", "layer 7");
seen.chosen = document.activeElement.querySelector("b").textContent;
seen.bars = ["inside", "outside", "range"].map((k) => all("figure")[0].querySelectorAll(`rect.${k}`).length);
all("#filter")[0].value = "LAYER 3";
all("#filter")[0].dispatchEvent(new Event("input"));
seen.filtered = names();
seen.output = all("#outputs td").map((cell) => cell.textContent);
seen.listed = all("li").map((item) => item.textContent);
seen.injected = all("#injected").length;
seen.bad_numbers = all("svg").some((chart) => /NaN|Infinity/.test(chart.innerHTML));
seen.fetched = performance.getEntriesByType("resource").length;
document.body.append(Object.assign(document.createElement("output"), { textContent: JSON.stringify(seen) }));
</script>"""


def report():
    bars = Bars(0, 4, (50, 9, 0, 1))
    clipped = [0.2, 0.03, 0.1, None, 0.5, 0.4, 0.0, 0.3]
    layers = [
        Layer(
            f"layer {i}" if i else MARKUP,
            "ADD",
            i,
            7 - i,
            "uint8",
            5.0 * i,
            3,
            0.9,
            share,
            (0, 2),
            0,
            9,
            bars,
        )
        for i, share in enumerate(clipped)
    ]
    layers.append(Layer("empty", "input", None, 0, "float32", None, 200, None, None, None, 0, 9, None))
    output = Output(MARKUP, 0.25, 1e-7, 0, 200, 1, 1, None, 0.5, 0.25, 0, 9)
    return Report(MARKUP, MARKUP, 9, (output,), tuple(layers), (MARKUP,), (), (MARKUP,))


@pytest.mark.slow
@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_a_reader_can_sort_filter_and_choose_and_names_stay_text(tmp_path):
    page = tmp_path / "report.html"
    report().save_html(page)
    page.write_text(page.read_text("utf-8").replace("</body>", f"{READER}</body>"), "utf-8")
    command = [BROWSER, *FLAGS.split(), f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")  # Chromium does not start as root otherwise
    document = subprocess.run(command, capture_output=True, check=True, timeout=180, encoding="utf-8").stdout
    seen = json.loads(html.unescape(re.search("<output>(.*)</output>", document)[1]))

    names = [layer.name for layer in report().layers]
    assert seen == {
        "initial": names,
        "cards": 6,
        "dots": 8,
        "ascending": [names[i] for i in (6, 1, 2, 0, 7, 5, 4, 3, 8)],
        "descending": [names[i] for i in (4, 5, 7, 0, 2, 1, 6, 3, 8)],
        "chosen": "layer 7",
        "bars": [2, 1, 1],
        "filtered": ["layer 3"],
        "output": [MARKUP, "0.25", "1.00e-7", "0", "exact", "100.00%", "\N{EN DASH}", "50.00%", "25.00%"],
        "listed": [f"Warning: {MARKUP}", MARKUP],
        "injected": 0,
        "bad_numbers": False,
        "fetched": 0,
    }
