import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from builder import Builder
from range_tables import embedded, mixed_graph, ranges_for, write_plainly

import jaxrt
from jaxrt import DataError, JaxrtWarning, Ranges
from jaxrt.circle import read_graph, write_graph
from jaxrt.cli.main import main
from jaxrt.ranges.embedding import embed_graph
from jaxrt.ranges.estimators import Estimator

EMBEDDER = Path(__file__).parents[3] / "shared/data/embedder"
VARIANTS = json.loads((EMBEDDER / "index.json").read_text())["variants"] if EMBEDDER.exists() else {}
PAIRS = {"input_0": (-1, 1), "op_0": (-2, 2), "op_1": (-3, 3), "op_2": (0, 1)}


def foreign(path, pairs):
    return write_plainly(path, {0: {f"model_0/subg_0/{name}": pair for name, pair in pairs.items()}})


def test_each_float_tensor_gets_its_own_range_and_nothing_else_does(tmp_path):
    graph = mixed_graph()
    ranges = ranges_for(graph)
    ranges.save(tmp_path / "m.h5")
    model = jaxrt.embed(jaxrt.Model(graph), tmp_path / "m.h5", min_percentile=0, max_percentile=100)
    extremes = zip(ranges.minima.min(axis=0), ranges.maxima.max(axis=0), strict=True)
    assert embedded(model.graph) == dict(zip(["x", "scaled", "left", "right"], extremes, strict=False))
    # A recorded model is still the same model.
    again = jaxrt.embed(model, ranges, min_percentile=50, max_percentile=50)
    assert embedded(again.graph)["x"] == (np.median(ranges.minima[:, 0]), np.median(ranges.maxima[:, 0]))


def test_other_weights_are_another_model():
    with pytest.raises(DataError, match="another model"):
        embed_graph(mixed_graph(weight=3), ranges_for(mixed_graph()), Estimator())


def test_a_placeholder_is_never_embedded(tmp_path):
    b = Builder()
    branch = b.subgraph(b.op("ABS", [b.input((1,), name="unreached")]))
    graph = replace(mixed_graph(), subgraphs=(*mixed_graph().subgraphs, branch))
    ranges = ranges_for(graph)
    ranges.minima[:, -2:] = ranges.maxima[:, -2:] = np.nan
    ranges.save(tmp_path / "m.h5")
    with pytest.warns(JaxrtWarning, match="'unreached', 't1'.*never ran"):
        assert "unreached" not in embedded(embed_graph(graph, Ranges.load(tmp_path / "m.h5"), Estimator()))


def test_one_pair_for_two_outputs_goes_to_neither(tmp_path):
    ranges = Ranges.load(foreign(tmp_path / "m.h5", PAIRS))
    with pytest.warns(JaxrtWarning, match="'left', 'right'.*one range for all outputs"):
        assert embedded(embed_graph(mixed_graph(), ranges, Estimator())) == {"x": (-1, 1), "scaled": (-2, 2)}


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (PAIRS | {"op_4": (0, 1)}, "have model_0/subg_0/op_4, but the model has no such op"),
        (PAIRS | {"input_1": (0, 1)}, "no such input"),
        ({"input_0": (0, 1)}, r"no run has a range for model_0/subg_0/op_0 \(tensor 'scaled'\)"),
        ({"op_0": (0, 1)}, "no run has a range for model_0/subg_0/input_0"),
    ],
)
def test_without_a_fingerprint_the_entries_must_fit(tmp_path, pairs, message):
    with pytest.raises(DataError, match=message):
        embed_graph(mixed_graph(), Ranges.load(foreign(tmp_path / "m.h5", pairs)), Estimator())


def test_names_give_away_a_renumbered_model():
    ranges = ranges_for(mixed_graph())
    columns = (replace(ranges.columns[0], name="scaled"), *ranges.columns[1:])
    with pytest.raises(DataError, match="is 'scaled' in the ranges, but 'x' in the model"):
        embed_graph(mixed_graph(), replace(ranges, columns=columns, fingerprint=None), Estimator())


def test_infinite_and_inverted_ranges_are_reported():
    ranges = ranges_for(mixed_graph())
    ranges.maxima[0, 1] = np.inf
    with pytest.warns(JaxrtWarning, match="infinite bounds.*'scaled'"):
        graph = embed_graph(mixed_graph(), ranges, Estimator(max_percentile=100))
    assert embedded(graph)["scaled"][1] == ranges.maxima[1:, 1].max()
    with pytest.warns(JaxrtWarning, match="minimum is above the maximum"):
        embed_graph(mixed_graph(), ranges_for(mixed_graph(), 50), Estimator("percentile", 100, 0))


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    graph = mixed_graph()
    ranges = ranges_for(graph)
    write_graph(graph, "m.circle")
    write_graph(mixed_graph(weight=3), "other.circle")
    ranges.save("m.h5")
    averaging = ["--method", "moving_average", "--moving-avg-batch", "2", "--moving-avg-const", "0.5"]
    assert main(["embed", "m.circle", "m.h5", "-o", "r.circle", *averaging]) == 0
    expected = embed_graph(graph, ranges, Estimator("moving_average", 1, 99, 2, 0.5))
    assert embedded(read_graph("r.circle")) == embedded(expected)
    assert main(["embed", "m.circle", "m.h5", "-o", "r.circle", "--max-percentile", "nan"]) == 2
    assert main(["embed", "other.circle", "m.h5", "-o", "wrong.circle"]) == 1
    assert "cannot embed 'm.h5' in 'other.circle'" in capsys.readouterr().err
    assert not Path("wrong.circle").exists()

    assert main(["minmax-embedder", "m.circle", "--min_percentile", "0", "m.h5"]) == 0
    assert capsys.readouterr() == ("", "")
    assert embedded(read_graph("out.circle"))["best"][0] == ranges.minima[:, 4].min()
    for words, start in [
        (["m.h5", "m.circle"], "Input circle is invalid"),
        (["--max_percentile", "101", "m.circle", "m.h5"], "Percentile must be ranged from 0 to 100"),
        (["m.circle"], "Invalid argument. You must have missed some argument."),
    ]:
        assert main(["minmax-embedder", *words]) == 1
        assert capsys.readouterr().out.startswith(start)


# Where upstream fails, or drops runs in silence: the exit status and what is said instead.
INSTEAD = {
    "no_ops_at_all": (1, "no run has a range for model_0/subg_0/op_0"),
    "op_missing_in_every_run": (1, "no run has a range for model_0/subg_0/op_"),
    "input_missing": (1, "no run has a range for model_0/subg_0/input_0"),
    "run_gaps": (0, "drops run"),
    "runs_start_at_1": (0, "drops run 4"),
    "runs_all_out_of_range": (0, "drops run"),
    "float64": (0, ""),
    "multi_output_op_absent": (0, "no new range for 'split5', 'split6'"),
    "ArgMax_000_float_tensors_only": (0, ""),
    "Gather_001_float_tensors_only": (0, ""),
    "If_000_float_tensors_only": (0, ""),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_odd_layouts_give_upstreams_ranges_or_a_better_message(tmp_path, capsys, name):
    model, file, result = (
        EMBEDDER / VARIANTS[name]["model"],
        EMBEDDER / "variants" / name,
        tmp_path / "r.circle",
    )
    status = main(["minmax-embedder", "-o", str(result), str(model), f"{file}.h5"])
    expected_status, message = INSTEAD.get(name, (0, ""))
    assert (status, message in "".join(capsys.readouterr())) == (expected_status, True)
    if name not in INSTEAD:
        assert embedded(read_graph(result)) == embedded(read_graph(f"{file}.embedded.circle"))
    elif name.startswith(("run", "float64")):
        assert embedded(read_graph(result)) == embedded(read_graph(model.with_name("embedded.circle")))
