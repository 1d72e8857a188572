"""The operator graph. Its arrows are followed on the sheet, as a reader would follow them."""

from collections import defaultdict
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from builder import Builder
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch, PathPatch
from shown import chain, looping, report_of

import jaxrt
from jaxrt import plot
from jaxrt.plot.layout import lay_out

ZOO = Path(__file__).parents[2] / "../shared/data/zoo"


def tangle(count, seed):
    """Each operator reads two earlier tensors, mostly recent ones."""
    random, b = np.random.default_rng(seed), Builder()
    tensors = [b.input((4,)), b.input((4,))]
    for _ in range(count):
        back = np.minimum(random.geometric([0.7, 0.15]), len(tensors))
        tensors.append(b.op("ADD", [tensors[-i] for i in back], "AddOptions"))
    return jaxrt.Model(b.graph(tensors[-1], tensors[-3]))


def boxes_of(ax):
    """{first line: box}"""
    found = {}
    for patch in (p for p in ax.patches if isinstance(p, FancyBboxPatch)):
        inside = next(text for text in ax.texts if patch.get_bbox().contains(*text.get_position()))
        found[inside.get_text()] = patch
    return found


def reference(title):
    return title.split()[0] if title[0].isdigit() else title


def followed(ax):
    """The (source, target) of every arrow. Fails if boxes overlap, or a line runs through one."""
    boxes = {reference(title): patch.get_bbox() for title, patch in boxes_of(ax).items()}
    corners = np.array([box.extents for box in boxes.values()])

    def holding(points, margin):
        points = np.reshape(points, (-1, 1, 2))
        return (
            ((points > corners[:, :2] - margin) & (points < corners[:, 2:] + margin)).all(axis=2).any(axis=0)
        )

    assert not any(a.overlaps(b) for a, b in combinations(boxes.values(), 2))
    stubs = [t for t in ax.texts if t.get_text().startswith("from ")]
    before, starts = defaultdict(list), set()
    for patch in (p for p in ax.patches if isinstance(p, PathPatch)):
        for line in patch.get_path().to_polygons(closed_only=False):
            assert not holding(np.linspace(line[:-1], line[1:], 9), -0.1).any()
            before[tuple(line[-1].round(3))].append(tuple(line[0].round(3)))
            starts.add(tuple(line[0].round(3)))

    def source(point):
        while point in before:
            (point,) = before[point]
        if (near := holding(point, 0.1)).any():
            return list(boxes)[near.argmax()]
        return min(stubs, key=lambda t: np.hypot(*np.subtract(t.get_position(), point))).get_text()[5:]

    tips = [(end, holding(end, 4.1)) for end in before if end not in starts]
    return {(source(end), list(boxes)[near.argmax()]) for end, near in tips if near.any()}


def wired(model):
    (subgraph,) = model.graph.subgraphs
    writers = {index: f"input {i}" for i, index in enumerate(subgraph.inputs)}
    writers |= {index: str(i) for i, op in enumerate(subgraph.operators) for index in op.outputs}
    reads = [(index, str(i)) for i, op in enumerate(subgraph.operators) for index in op.inputs]
    reads += [(index, f"output {i}") for i, index in enumerate(subgraph.outputs)]
    return {(writers[index], reader) for index, reader in reads if index in writers}


@pytest.mark.parametrize("count", [4, 30, 150])
def test_the_arrows_are_the_models_and_avoid_every_box(count):
    model = tangle(count, seed=count)
    assert followed(plot.graph(model).axes[0]) == wired(model)


@pytest.mark.zoo
@pytest.mark.skipif(not ZOO.is_dir(), reason="needs the zoo")
@pytest.mark.parametrize("name", ["minilm_l6", "selfie_segmentation", "resnet18"])
def test_the_arrows_of_real_models(name):
    model = jaxrt.load(ZOO / name / "model.circle")
    assert followed(plot.graph(model).axes[0]) == wired(model)


def test_a_part_says_where_its_tensors_come_from_and_go():
    model = tangle(30, seed=1)
    (ax,) = plot.graph(model, ops=range(10, 16)).axes
    assert followed(ax) == {(a, b) for a, b in wired(model) if b.isdigit() and 10 <= int(b) < 16}
    assert any(text.get_text().startswith("to 16") for text in ax.texts)


def test_branches_that_start_crossed_are_untangled_and_a_skip_is_straight():
    layout = lay_out([10] * 6, [(0, 1), (0, 2), (1, 4), (2, 3), (3, 5), (4, 5), (0, 5)], gap=2)
    x = layout.across
    assert layout.rows == [0, 1, 1, 2, 2, 3, 1, 2]
    assert (x[1], x[2], x[6]) == pytest.approx((x[4], x[3], x[7]))


def test_control_flow_has_a_panel_for_each_subgraph():
    (ax,) = plot.graph(jaxrt.Model(looping())).axes
    assert {"0 WHILE (cond 1, body 2)", "0 SUM", "1 LESS", "0 ADD"} < set(boxes_of(ax))
    assert {"subgraph 1: cond of op 0", "subgraph 2: body of op 0"} < {text.get_text() for text in ax.texts}


def test_operators_that_only_prepare_weights_are_left_out():
    b = Builder()
    weights = b.op("DEQUANTIZE", [np.ones(4, np.float16)], out=b.tensor((4,)))
    model = jaxrt.Model(b.graph(b.op("CUSTOM:Scale", [b.input((4,)), weights])))
    assert list(boxes_of(plot.graph(model).axes[0])) == ["input 0", "1 CUSTOM:Scale", "output 0"]
    assert list(boxes_of(plot.graph(model, ops=[0]).axes[0])) == ["0 DEQUANTIZE"]


def test_a_report_colours_worse_layers_redder():
    (ax,) = plot.graph(jaxrt.Model(chain("xabcd")), report_of({"x": 200, "a": 35, "b": 12, "c": 200})).axes
    green = {reference(title): box.get_facecolor()[1] for title, box in boxes_of(ax).items()}
    assert green["1"] < green["0"] < green["2"] == green["input 0"] != green["3"]
    assert {"12.0 dB", "no error", "not compared"} < {text.get_text() for text in ax.texts}


def test_text_stays_within_its_box_on_small_axes():
    ax = Figure(figsize=(3, 2), dpi=300).subplots()
    plot.graph(jaxrt.Model(chain(["x", "W" * 40, "y"])), ax=ax).draw_without_rendering()
    box = boxes_of(ax)["0 RELU"].get_window_extent()
    name = next(text for text in ax.texts if "WWW" in text.get_text()).get_window_extent()
    assert box.x0 < name.x0 < name.x1 < box.x1 < name.x1 + box.width / 5


@pytest.mark.parametrize(
    ("count", "arguments", "message"),
    [
        (3, {"ops": [7]}, "ops holds 7, expected positions of the model's 2 operators"),
        (3, {"ops": ["t1"]}, "ops holds 't1'"),
        (3, {"ops": range(5, 9)}, "ops is range"),
        (3, {"ops": 1}, "ops is 1"),
        (3, {"report": report_of({"other": 3})}, "not of this model"),
        (2002, {}, "2,001 operators are too many"),
    ],
)
def test_mistakes_say_what_to_do(count, arguments, message):
    with pytest.raises(jaxrt.JaxrtError, match=message):
        plot.graph(jaxrt.Model(chain([f"t{i}" for i in range(count)])), **arguments)
