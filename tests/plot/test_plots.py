"""The plots of ranges, histograms and errors, read back from their artists."""

import io
import pickle
import sys
from dataclasses import replace

import matplotlib
import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from range_tables import chain_ranges, ranges_for
from shown import NAMES, chain, looping, report_of

import jaxrt
from jaxrt import plot
from jaxrt.ranges.histograms import Histogram, bins_of
from jaxrt.ranges.ranges import Ranges
from jaxrt.ranges.table import Column


def ranges_of_values(values, name="x"):
    """`values` is [records, values]."""
    values = np.float32(values)
    histogram = Histogram(*np.unique(bins_of(values), return_counts=True))
    extremes = values.min(axis=1, keepdims=True), values.max(axis=1, keepdims=True)
    column = Column(0, "input", 0, name=name)
    return Ranges(
        (column,), *extremes, np.arange(len(values)), np.zeros((1, 3), int), histograms=(histogram,)
    )


def texts(figure):
    figure.savefig(io.BytesIO(), format="raw", dpi=30)
    return [text.get_text() for text in figure.findobj(Text)]


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def bounds(ax):
    return [line.get_xdata()[0] for line in ax.lines]


def test_ranges_draw_the_extremes_the_medians_and_the_chosen_bounds():
    ranges = chain_ranges(21, 3)
    (ax,) = plot.ranges(ranges, method={"min_percentile": 10, "max_percentile": 80}).axes
    whole, usual, chosen = ([path.vertices[:, 1] for path in c.get_paths()] for c in ax.collections)
    lows, highs = ranges.minima, ranges.maxima
    np.testing.assert_allclose(np.array(whole)[:, 1:3].T, [lows.min(axis=0), highs.max(axis=0)])
    np.testing.assert_allclose(np.array(usual)[:, 1:3].T, np.median([lows, highs], axis=1))
    expected = np.r_[np.percentile(lows, 10, axis=0), np.percentile(highs, 80, axis=0)]
    np.testing.assert_allclose(np.array(chosen)[:, 0], expected, rtol=1e-5)
    assert [label.get_text() for label in ax.get_xticklabels()] == ["in", "t0", "t1", "t2"]
    assert (legend(ax)[-1], ax.get_yscale()) == ("clipped by percentile 10 to 80", "linear")


def test_many_ranges_name_the_widest_and_a_huge_one_makes_the_axis_logarithmic(tmp_path):
    ranges = chain_ranges(3, 99)
    ranges.minima[1, 50], ranges.maxima[:, 7], ranges.minima[:, 7] = -3e38, np.nan, np.nan
    ranges.save(tmp_path / "minmax.h5", runs=False)
    figure = plot.ranges(tmp_path / "minmax.h5")
    assert "op 0" in texts(figure)
    assert figure.axes[0].get_xlabel().startswith("A: op 49, t49\n")
    assert figure.axes[0].get_yscale() == "symlog"
    assert plot.ranges(ranges, log=False, method=None).axes[0].get_yscale() == "linear"


def test_a_histogram_counts_the_values_and_says_what_each_method_clips():
    values = np.random.default_rng(0).normal(size=(50, 2000))
    methods = [{"method": "value_percentile", "min_percentile": 5, "max_percentile": 95}, {"dtype": "int16"}]
    (ax,) = plot.histogram(ranges_of_values(values), "x", method=methods).axes
    counts, edges, _ = ax.patches[0].get_data()
    assert counts.sum() == values.size
    np.testing.assert_allclose(counts, np.histogram(values, edges)[0], rtol=0.02, atol=25)
    reach = max(-np.percentile(values.min(axis=1), 1), np.percentile(values.max(axis=1), 99))
    np.testing.assert_allclose(bounds(ax), [*np.percentile(values, [5, 95]), -reach, reach], rtol=2e-3)
    assert legend(ax)[0].endswith("clips 10%")
    assert legend(ax)[1].startswith("percentile 1 to 99, int16")


@pytest.mark.parametrize("values", [[[0, 0, 0, 3, 6, 6]], [[0, 0]], [[2, 2]], [[-6, -6, -1, 0]]])
def test_values_that_pile_up_on_a_bound_are_not_clipped(values):
    (ax,) = plot.histogram(ranges_of_values(values), "x").axes
    assert legend(ax)[0].endswith("clips nothing")
    assert bounds(ax) == [min(0, np.min(values)), max(0, np.max(values))]
    assert ax.patches[0].get_data()[0].sum() == np.size(values)


def test_a_histogram_from_a_report_shows_what_the_second_model_stores():
    (ax,) = plot.histogram(report_of({"x": 9, "y": 8}), "y").axes
    assert (bounds(ax), legend(ax)) == ([0, 2], ["uint8: 0 to 2, clips 25%"])
    assert ax.patches[0].get_data()[0].tolist() == [50, 9, 0, 1]


def test_errors_go_in_running_order_with_exact_layers_apart():
    (ax,) = plot.errors(report_of({"x": 40, "a": 200, "b": 7, "c": None})).axes
    alone, accumulated, exact = ax.lines
    np.testing.assert_array_equal(alone.get_ydata(), [40, np.nan, 7, np.nan])
    np.testing.assert_allclose(accumulated.get_ydata(), [50, 49.9, 49.8, 49.7])
    assert list(exact.get_xdata()) == [1]
    assert ax.get_ylim()[1] < 60


def test_many_errors_name_the_worst():
    alone = {f"t{i}": 40 for i in range(90)} | {"t61": 3, "t5": 9, "t70": 11}
    label = plot.errors(report_of(alone)).axes[0].get_xlabel()
    assert label == "A: op 60, t61\nB: op 4, t5\nC: op 69, t70"


@pytest.mark.parametrize("others", [0, 60])
def test_names_stay_text(others):
    names = [*list(NAMES)[1:], *(f"t{i}" for i in range(others))]
    ranges = ranges_for(chain(names))
    ranges.maxima[0, :3] = 9, 8, 7
    figures = [plot.ranges(ranges), plot.errors(report_of({name: i for i, name in enumerate(names)}))]
    for figure in figures + [plot.graph(jaxrt.Model(chain(names)))] * (not others):
        shown = "\n".join(texts(figure))  # the malformed formula would fail here
        assert all(NAMES[name] in shown for name in names[:3])


@pytest.mark.filterwarnings("error:Glyph")
def test_letters_that_the_font_lacks_are_spelled_out():
    name = "_$\\bad{$ \xe9\ud55c"
    assert "_$\\bad{$ \xe9\\ud55c" in texts(plot.histogram(ranges_of_values([[1, 2]], name), name))


def test_plots_draw_on_given_axes_and_change_no_setting():
    settings = repr(matplotlib.rcParams.copy())
    figure = Figure()
    axes = figure.subfigures(1, 2)[0].subplots(4)
    report = report_of({"x": 9, "y": 8})
    assert plot.ranges(chain_ranges(2, 2), ax=axes[0]) is figure
    assert plot.histogram(report, "x", ax=axes[1]) is figure
    assert plot.errors(report, ax=axes[2]) is figure
    assert plot.graph(jaxrt.Model(looping()), ax=axes[3]) is figure
    assert figure.axes == list(axes) and all(ax.has_data() for ax in axes)
    assert repr(matplotlib.rcParams.copy()) == settings


def test_a_new_figure_shows_itself_and_is_unknown_to_pyplot():
    figure = pickle.loads(pickle.dumps(plot.errors(report_of({"x": 9}))))
    assert figure.canvas.manager is None
    assert figure._repr_png_().startswith(b"\x89PNG")


REPORT, RANGES = report_of({"conv1": 9}), ranges_of_values([[1, 2]], "conv1")


@pytest.mark.parametrize("source", [REPORT, RANGES])
def test_a_part_of_a_name_will_do_and_the_picture_shows_all_of_it(source):
    assert plot.histogram(source, "nv1").axes[0].get_xlabel() == "conv1"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot.histogram(RANGES, "conv_1"), "no tensor 'conv_1'; did you mean 'conv1'?"),
        (lambda: plot.histogram(REPORT, "fc"), "the report has no layer 'fc'; `layers` lists"),
        (lambda: plot.histogram(RANGES, 3), "no tensor with index 3.* or 'op 3'"),
        (lambda: plot.histogram(chain_ranges(2, 2), "t0"), "histograms=True"),
        (lambda: plot.histogram(REPORT, "conv1", method="mse"), "give `Ranges`"),
        (lambda: plot.histogram(RANGES, "conv1", method=["mse", "best"]), "no method 'best'"),
        (lambda: plot.ranges(RANGES, method={"percent": 3}), "no setting 'percent'"),
        (lambda: plot.ranges(RANGES, method={"dtype": "int4"}), "dtype is 'int4'"),
        (lambda: plot.ranges(RANGES, method=["mse"]), "not list"),
        (lambda: plot.ranges(chain_ranges(0, 2)), "no finite value"),
        (lambda: plot.ranges(REPORT), "expected ranges"),
        (lambda: plot.errors(RANGES), "expected a report"),
        (lambda: plot.errors(replace(REPORT, layers=())), "outputs_only"),
        (lambda: plot.errors(REPORT, ax=np.zeros(2)), "one matplotlib Axes"),
    ],
)
def test_mistakes_say_what_to_do(call, message):
    with pytest.raises(jaxrt.JaxrtError, match=message):
        call()


def test_without_matplotlib_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(jaxrt.JaxrtError, match="`plot` extra"):
        plot.errors(REPORT)
