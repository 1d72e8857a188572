"""Groups of weights and embedding tables, as the files hold them."""

import numpy as np
import pytest
from builder import Builder, litert

import jaxrt
from jaxrt.circle import serialize_graph
from jaxrt.graph import TensorType

WEIGHTS = np.random.default_rng(0).normal(size=(6, 64)).astype(np.float32)
WEIGHTS[5] = 0
IDS = np.int64([[4, 0, 2]])


def dense(weights=WEIGHTS):
    b, depth = Builder(), weights.shape[1]
    inputs = [b.input((depth, depth)), weights]
    return b.model(
        b.op("FULLY_CONNECTED", inputs, "FullyConnectedOptions", out=b.tensor((depth, len(weights))))
    )


def saved(model, **options):
    return jaxrt.load(serialize_graph(jaxrt.quantize(model, **options).graph))


def test_a_ggml_block_is_a_half_float_and_then_sixteen_pairs_of_codes():
    (tensor,) = [t for t in saved(dense(), scheme="w4", group_size=32).graph.tensors if t.raw is not None]
    blocks = tensor.raw.reshape(-1, 18)
    scale = blocks[:, :2].copy().view("<f2").astype(np.float32)
    codes = np.concatenate([blocks[:, 2:] % 16, blocks[:, 2:] // 16], axis=1).astype(int) - 8
    groups = WEIGHTS.reshape(-1, 32)
    assert (tensor.type, tensor.shape) == (TensorType.GGML_Q4_0, WEIGHTS.shape)
    np.testing.assert_array_equal(codes, np.clip(np.rint(groups / scale), -8, 7))
    assert (abs(scale) <= abs(groups).max(1, keepdims=True) / 6.99 + 1e-7).all()
    assert (scale < 0).any() and (scale > 0).any()


@pytest.mark.filterwarnings("ignore:jaxrt runs groups")
@pytest.mark.parametrize(("scheme", "top"), [("w4", 7), ("w8", 127)])
@pytest.mark.parametrize("size", [8, 32, 64])
def test_each_weight_is_within_half_a_step_of_its_group(scheme, top, size):
    found = saved(dense(), scheme=scheme, group_size=size)(np.eye(64, dtype=np.float32))[0].T
    groups = WEIGHTS.reshape(-1, size)
    steps = abs(groups).max(1, keepdims=True) / top
    assert (abs(found.reshape(-1, size) - groups) <= 0.57 * steps).all()  # the scale is rounded too


def test_groups_that_ones_runtime_lacks_get_a_warning():
    with pytest.warns(jaxrt.JaxrtWarning, match="ONE's runtime only those of 32"):
        jaxrt.quantize(dense(), scheme="w4", group_size=64)


def test_a_weight_beyond_a_half_floats_reach_is_refused():
    with pytest.raises(jaxrt.ModelError, match="too large"):
        jaxrt.quantize(dense(WEIGHTS * 1e7), scheme="w4", group_size=32)


def test_a_twin_says_that_it_cannot_train_groups():
    with pytest.raises(jaxrt.ModelError, match="without a group size"):
        jaxrt.Twin(saved(dense(), scheme="w4", group_size=32))


def lookup(table, is_factor=False, batch=1):
    b = Builder()
    rows = b.tensor((batch, -1, table.shape[1]))
    y = b.op("GATHER", [table, b.input((batch, -1), np.int64)], "GatherOptions", out=rows)
    if is_factor:
        y = b.op("MUL", [y, b.input((1, -1, 64))], "MulOptions", out=b.tensor((1, -1, 64)))
    return b.model(y)


@pytest.mark.parametrize(
    ("layers", "top", "batch"), [(None, 127, 1), ({"GATHER": "int4"}, 7, 1), (None, 127, -1)]
)
def test_a_table_has_a_scale_for_each_row_and_litert_reads_it(layers, top, batch):
    model = saved(lookup(WEIGHTS, batch=batch), scheme="w4", layers=layers)
    steps = abs(WEIGHTS[IDS]).max(-1, keepdims=True) / top
    (found,) = model(IDS)
    assert 0.2 < (abs(found - WEIGHTS[IDS]) / steps).max() <= 0.501
    np.testing.assert_allclose(litert(model.graph, IDS)[0], found, rtol=1e-6)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (lookup(np.triu(np.full((6, 64), -np.inf, np.float32), 1)), {}),
        (lookup(WEIGHTS, is_factor=True), {}),
        (lookup(WEIGHTS), {"effort": "none"}),
        (lookup(WEIGHTS[:, :4]), {}),
    ],
    ids=["masks", "rotary positions", "no effort", "anchor boxes"],
)
def test_tables_that_stay_float(model, options):
    with pytest.warns(jaxrt.JaxrtWarning, match="no weight was quantized"):
        assert not any(t.is_quantized for t in saved(model, scheme="w8", **options).graph.tensors)


def tied_classifier():
    b = Builder()
    ids = b.input((1,), np.int32)
    x = b.op("GATHER", [b.constant(WEIGHTS, name="table"), ids], "GatherOptions", out=b.tensor((1, 64)))
    inputs = [x, b.constant(WEIGHTS, name="scores")]
    x = b.op("FULLY_CONNECTED", inputs, "FullyConnectedOptions", out=b.tensor((1, 6)))
    return b.model(b.op("SOFTMAX", [x], "SoftmaxOptions", out=b.tensor((1, 6)), beta=1.0))


def test_a_last_softmax_is_no_attention_and_so_the_layer_before_it_has_the_named_width():
    model = saved(tied_classifier(), scheme="w4")
    assert {t.type for t in model.graph.tensors if t.is_quantized} == {TensorType.INT4}


def test_without_effort_a_filter_that_equals_a_table_keeps_its_name():
    model = saved(tied_classifier(), scheme="w4", effort="none")
    assert [t.name for t in model.graph.tensors if t.is_quantized] == ["scores"]
