"""The tables of a notebook, read back by an XML parser, which also refuses any unbalanced markup."""

from dataclasses import replace
from xml.etree import ElementTree

import jax
import numpy as np
import pytest
from builder import Builder
from range_tables import chain_ranges, mixed_graph, ranges_for
from shown import NAMES, chain, looping, report_of

import jaxrt
from jaxrt.graph import Quantization
from jaxrt.ranges.ranges import Ranges
from jaxrt.ranges.table import Column
from jaxrt.runtime.display import model_html

DASH = "\N{EN DASH}"


def text(node):
    return "".join(node.itertext())


def read(html):
    """The paragraphs, and each table as a list of {heading: cell}."""
    root, tables = ElementTree.fromstring(html), []
    for table in root.iter("table"):
        headings, *rows = ([text(cell) for cell in row] for row in table.iter("tr"))
        tables.append([dict(zip(headings, row, strict=True)) for row in rows])
    return [text(p).strip() for p in root.iter("p")], tables


def column(rows, heading):
    return [row[heading] for row in rows]


def test_a_model_lists_its_ends_and_operators_and_what_keeps_it_from_running():
    paragraphs, (ends, operators) = read(model_html(mixed_graph(), 0))
    assert paragraphs == ["Model 4 operators, 6 constant values", "Unsupported: CUSTOM:Log"]
    assert ends[0] == {"": "input 0", "tensor": "x", "type": "float32[4]"}
    assert column(ends, "tensor") == ["x", "right", "best"]
    assert column(operators, "writes") == ["scaled", "left", "right", "best", DASH]
    assert column(operators, "reads") == ["input 0", "0", "", "1", "2"]


def test_a_model_shows_while_it_is_traced_and_when_it_contradicts_itself():
    b, seen = Builder(), []
    x = b.input((1, 2))
    model = b.model(b.op("FULLY_CONNECTED", [x, np.ones((3, 2), np.float32), None], "FullyConnectedOptions"))
    jax.eval_shape(lambda traced: seen.append(traced._repr_html_()), model)
    assert seen == [model._repr_html_()]

    b = Builder()
    paragraphs, (_, operators) = read(jaxrt.Model(b.graph(b.op("ADD", [b.input((1,))])))._repr_html_())
    assert paragraphs[1].startswith("Cannot run: ")
    assert column(operators, "operator") == ["ADD"]


def test_scales_and_recorded_ranges_show_where_there_are_some():
    b = Builder()
    x = b.input((-1, 4), np.uint8, "x", quantization=Quantization((0.5,), (3,)))
    y = b.op("DEQUANTIZE", [x], out=b.tensor((-1, 4), quantization=Quantization(min=(-0.0,), max=(2.5,))))
    first, last = read(model_html(b.graph(y), 0))[1][0]
    assert list(first.values())[2:] == ["uint8[-1, 4]", "0.5", "3", DASH]
    assert list(last.values())[2:] == ["float32[-1, 4]", DASH, DASH, "0 to 2.5"]


def test_a_model_shows_the_subgraphs_that_it_may_run():
    _, (_, main, cond, body) = read(model_html(looping(), 0))
    assert column(main + cond + body, "operator") == ["WHILE (cond 1, body 2)", "SUM", "LESS", "ADD"]
    paragraphs, (ends, _) = read(model_html(looping(), 2))
    assert "runs subgraph 2 of 3" in paragraphs[0]
    assert column(ends, "tensor") == ["value", "doubled"]


def test_ranges_show_extremes_their_records_and_what_is_missing():
    nan = np.nan
    ranges = Ranges(
        (Column(0, "input", 0, name="x"), Column(1, "op", 2, 1, "never")),
        np.float32([[-1, nan], [-3, nan], [0, nan]]),
        np.float32([[1, nan], [2, nan], [9, nan]]),
        np.array([4, 5, 6]),
        np.array([[2, 0, 0], [0, 0, 0]]),
        total_records=8,
        skipped={7: "empty", 1: "it is <cut> short"},
    )
    paragraphs, ((first, second),) = (
        ElementTree.fromstring(ranges._repr_html_()).findall(p) for p in ("p", "table/tbody")
    )
    assert text(paragraphs[0]) == "Ranges of 2 tensors on 3 records of the data set's 8"
    assert text(paragraphs[1]).startswith("No range for 1 tensor")
    assert text(paragraphs[2]) == "Skipped 2 bad records. The first is 1: it is <cut> short"
    assert list(map(text, first)) == ["input 0", "x", "-3", "5", "9", "6", "-1 to 2", "4.00\xd7", "2 NaN"]
    assert list(map(text, second)) == ["subgraph 1, op 2.1", "never", *[DASH] * 7]


def test_ranges_of_no_records_show():
    paragraphs, (rows,) = read(ranges_for(mixed_graph(), runs=0)._repr_html_())
    assert paragraphs[0] == "Ranges of 5 tensors on 0 records"
    assert column(rows, "tensor") == ["x", "scaled", "left", "right", "best"]


def test_long_ranges_put_the_most_stretched_first_and_fold_the_rest():
    ranges = chain_ranges(9, 999)
    ranges.maxima[3, 700] = 1e6
    html = ranges._repr_html_()
    _, (shown, folded) = read(html)
    assert (shown[0]["tensor"], len(shown), len(folded)) == ("t699", 12, 400)
    assert text(ElementTree.fromstring(html).find("details/summary")).startswith("988 more tensors")


def test_a_report_has_the_figures_that_it_prints():
    report = replace(report_of({"x": 200, "a": 12.34, "b": None}, ["look out"]), only_in_first=("c",))
    paragraphs, (outputs, layers) = read(report._repr_html_())
    assert paragraphs[1:] == ["Warning: look out", "Unmatched layers: 1 in the first model, 0 in the second"]
    assert list(outputs[0].values()) == ["b", "0.25", "1e-07", "0", "exact", "100.00%"]
    assert column(layers, "alone dB") == ["12.3", DASH, "exact"]
    assert str(report).splitlines()[4].split() == [*list(layers[0].values())[1:], "a"]


@pytest.mark.parametrize(
    "html",
    [
        lambda: model_html(replace(chain(list(NAMES)), description="$<i>$"), 0),
        lambda: model_html(chain(list(NAMES), "CUSTOM:$<i>$"), 0),
        lambda: ranges_for(chain(list(NAMES)))._repr_html_(),
        lambda: report_of(dict.fromkeys(NAMES, 9), ["'$<i>$' is odd"])._repr_html_(),
    ],
)
def test_names_stay_text(html):
    root = ElementTree.fromstring(html())
    assert set(NAMES.values()) <= {text(code) for code in root.iter("code")}
    assert not {"script", "i"} & {node.tag for node in root.iter()}
    # MathJax needs two dollars, or a backslash and what follows it, in one run of text.
    assert {run for run in root.itertext() if "$" in run or "\\" in run} == {"$", "\\"}


def test_a_long_name_keeps_both_ends_and_shows_whole_under_the_pointer():
    name = 'start"' + "<middle>" * 20 + "end"
    code = ElementTree.fromstring(model_html(chain([name, "y"]), 0)).find(".//td/code")
    assert (code.get("title"), len(code.text)) == (name, 48)
    assert code.text.startswith('start"') and code.text.endswith("end")
