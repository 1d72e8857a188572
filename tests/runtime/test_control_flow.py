"""Branches, loops, state and shapes that depend on values: outputs and ranges."""

import jax
import numpy as np
import pytest
from builder import Builder, litert
from runtime.flows import accumulating, branching, looping, unary

import jaxrt
from jaxrt.graph import TensorType
from jaxrt.pipelines.record_minmax import record_executions
from jaxrt.pipelines.records import open_records
from jaxrt.runtime.runner import Runner


def series(ranges, name):
    """[(min, max)] for the runs that have an entry."""
    (column,) = [i for i, c in enumerate(ranges.columns) if c.name == name]
    pairs = zip(ranges.minima[:, column].tolist(), ranges.maxima[:, column].tolist(), strict=True)
    return [pair for pair in pairs if not np.isnan(pair[0])]


FLAGS, PAIRS = np.array([[True], [False], [True]]), np.float32([[1, 4], [-9, 30], [4, 9]])


def test_a_branch_not_taken_adds_nothing_not_even_its_nan():
    model = branching(unary("SQRT", name="root"), unary("NEG", name="negated"))
    assert jax.jit(jax.vmap(model))(FLAGS, PAIRS)[0].tolist() == [[1, 2], [9, -30], [2, 3]]
    ranges = jaxrt.calibrate(model, list(zip(FLAGS, PAIRS, strict=True)))
    assert series(ranges, "root") == [(1, 2), (2, 3)]
    assert series(ranges, "negated") == [(-30, 9)]
    assert series(ranges, "y") == [(1, 2), (-30, 9), (2, 3)]
    assert not ranges.left_out.any()


def test_branches_may_differ_in_shape():
    model = branching(unary("TILE", np.int32([2])), unary("NEG"))
    assert model(FLAGS[0], PAIRS[0])[0].tolist() == [1, 4, 1, 4]
    assert model(FLAGS[1], PAIRS[0])[0].tolist() == [-1, -4]
    with pytest.raises(jaxrt.UnsupportedError, match=r"operator 0 \(IF.*Call the model directly"):
        jax.jit(model)(FLAGS[0], PAIRS[0])


@pytest.fixture
def only_batches(monkeypatch):
    """Records that cannot be traced together would quietly run one by one."""
    monkeypatch.setattr(Runner, "_run_alone", lambda *_: pytest.fail("a record ran alone"))


def test_loops_of_different_lengths_share_a_batch(only_batches):
    model = looping()
    expected = [litert(model.graph, pair)[0].tolist() for pair in PAIRS]
    assert jax.jit(jax.vmap(model))(PAIRS)[0].tolist() == expected == [[4, 16], [-9, 30], [8, 18]]
    ranges = jaxrt.calibrate(model, [(pair,) for pair in PAIRS])
    assert series(ranges, "sum") == [(5, 20), (21, 21), (13, 26)]
    assert series(ranges, "doubled") == [(2, 16), (8, 18)]


def test_the_recorder_keeps_an_entry_for_each_execution():
    model = looping()
    ranges = record_executions(model, open_records([(pair,) for pair in PAIRS], model), print)
    assert [low for low, _ in series(ranges, "sum")] == [5, 10, 20, 21, 13, 26]
    assert series(ranges, "doubled") == [(2, 8), (4, 16), (8, 18)]
    assert series(ranges, "y") == [(4, 16), (-9, 30), (8, 18)]


def test_a_loop_may_grow_its_tensors():
    model = looping(grow=True)
    assert model(PAIRS[:1])[0].tolist() == [[1, 4] * 4]
    assert series(jaxrt.calibrate(model, PAIRS[::2]), "sum") == [(5, 20), (13, 26)]


def test_state_is_fresh_unless_it_is_carried():
    model, records = accumulating(), [(pair,) for pair in PAIRS]
    assert model(PAIRS[0])[0].tolist() == model(PAIRS[0])[0].tolist() == [101, 104]
    state, _ = model.step(None, PAIRS[0])
    assert model.step(state, PAIRS[1])[1][0].tolist() == [92, 134]
    assert series(jaxrt.calibrate(model, records), "total") == [(101, 104), (91, 130), (104, 109)]
    carried = jaxrt.calibrate(model, records, carry_state=True, batch_size=2)
    assert series(carried, "total") == [(101, 104), (92, 134), (96, 143)]


def test_a_composite_runs_its_decomposition_each_time():
    b = Builder()
    x = b.input((2,))
    for _ in range(2):
        x = b.op("STABLEHLO_COMPOSITE", [x], "StableHLOCompositeOptions", decomposition_subgraph_index=1)
    model = b.model(x, others=[unary("SQUARE", name="square")])
    assert model(np.float32([2, 3]))[0].tolist() == [16, 81]
    assert series(jaxrt.calibrate(model, [(np.float32([2, 3]),)]), "square") == [(4, 81)]


def test_shape_arithmetic_is_static_under_jit():
    b = Builder()
    x = b.input((-1, 2, 3))
    shape = b.op("SHAPE", [x], "ShapeOptions", out=b.tensor((3,), np.int32), out_type=TensorType.INT32)
    y = b.op("RESHAPE", [x, b.op("REVERSE_V2", [shape, np.int32([0])])])
    assert jax.jit(b.model(y))(np.zeros((5, 2, 3), np.float32))[0].shape == (3, 2, 5)


def test_shapes_that_depend_on_values():
    b = Builder()
    x, shape = b.input((-1,)), b.input((2,), np.int32)
    kept, where = b.tensor((-1,), name="kept"), b.tensor((-1,), np.int32)
    b.op("UNIQUE", [b.op("ABS", [x])], "UniqueOptions", out=[kept, where])
    model = b.model(b.op("NEG", [b.op("RESHAPE", [kept, shape])], out=b.tensor(name="y")), where)
    records = [(np.float32([3, -3, 1]), np.int32([2, 1])), (np.float32([5, 6, -7, 5]), np.int32([1, -1]))]
    assert [output.tolist() for output in model(*records[0])] == [[[-3], [-1]], [0, 0, 1]]
    assert model(*records[1])[0].tolist() == [[-5, -6, -7]]
    ranges = jaxrt.calibrate(model, records)
    assert (series(ranges, "kept"), series(ranges, "y")) == ([(1, 3), (5, 7)], [(-3, -1), (-7, -5)])


def test_an_index_out_of_range_names_its_record():
    b = Builder()
    table = np.arange(200, dtype=np.float32)
    model = b.model(b.op("GATHER", [table, b.input((1,), np.int32)], "GatherOptions"))
    with pytest.raises(jaxrt.DataError, match=r"operator 0 \(GATHER"):
        model(np.int32([200]))
    with pytest.raises(jaxrt.DataError, match=r"record 2: operator 0 \(GATHER"):
        jaxrt.calibrate(model, np.int32([[0], [199], [200], [1]]))


def test_a_loop_in_a_branch_not_taken_does_not_hold_up_the_batch(only_batches):
    """Side by side, records run both branches; doubling [0, 0] would never reach 20."""
    loop, *others = looping().graph.subgraphs
    b = Builder()
    inputs = [b.input((1,), bool), b.input((2,))]
    y = b.op(
        "IF", inputs, "IfOptions", out=b.tensor((2,), name="z"), then_subgraph_index=3, else_subgraph_index=4
    )
    model = b.model(y, others=[*others, loop, unary("EXP")])
    flags, pairs = FLAGS[:2], np.float32([[1, 4], [0, 0]])
    assert jax.vmap(model)(flags, pairs)[0].tolist() == [[4, 16], [1, 1]]
    assert series(jaxrt.calibrate(model, list(zip(flags, pairs, strict=True))), "doubled") == [(2, 16)]


def test_both_branches_may_call_one_subgraph_on_different_shapes():
    def caller(repeats):
        b = Builder()
        tiled = b.op("TILE", [b.input((2,)), np.int32([repeats])])
        options = {"then_subgraph_index": 3, "else_subgraph_index": 3}
        y = b.op("IF", [np.array(True), tiled], "IfOptions", **options, out=b.tensor((-1,)))
        return b.subgraph(b.op("SLICE", [y, np.int32([0]), np.int32([2])]))

    model = branching(caller(1), caller(2), unary("NEG", name="negated", shape=(-1,)))
    ranges = jaxrt.calibrate(model, list(zip(FLAGS, PAIRS, strict=True)))
    assert series(ranges, "negated") == [(-4, -1), (-30, 9), (-9, -4)]
