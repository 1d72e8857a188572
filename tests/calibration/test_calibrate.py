import jax
import numpy as np
import pytest
from builder import Builder

import jaxrt

LOWEST = np.finfo(np.float32).min
pytestmark = pytest.mark.filterwarnings("error::jaxrt.JaxrtWarning")


def table(ranges):
    return np.stack([ranges.minima, ranges.maxima], axis=-1)


def finite_range(values):
    kept = values[np.isfinite(values) & (values != LOWEST)]
    return [kept.min(), kept.max()] if kept.size else [np.nan, np.nan]


def expected_table(*tensors):
    """Each tensor is stacked over the records."""
    return np.float32([[finite_range(values) for values in record] for record in zip(*tensors, strict=True)])


def chain(size, *kinds):
    b = Builder()
    x = b.input((1, size), name="x")
    for kind in kinds:
        x = b.op(kind, [x], out=b.tensor((1, size), name=kind))
    return b.model(x)


@pytest.mark.parametrize("size", [100, 100_000])
def test_unusual_values_are_left_out_wherever_they_are(size):
    model = chain(size, "RELU", "NEG")
    for kind, unusual in enumerate([np.nan, -np.inf, LOWEST]):
        for position in (0, size // 2, size - 1):
            x = np.random.default_rng(position).normal(size=(2, size)).astype(np.float32)
            x[1, position] = unusual
            if np.isnan(unusual):
                with pytest.warns(jaxrt.JaxrtWarning, match="3 NaN .* tensor 'x' in record 1"):
                    ranges = jaxrt.calibrate(model, x)
            else:
                ranges = jaxrt.calibrate(model, x)
            np.testing.assert_array_equal(
                table(ranges), expected_table(x, np.maximum(x, 0), -np.maximum(x, 0))
            )
            assert ranges.left_out[0].tolist() == [int(k == kind) for k in range(3)]


@pytest.mark.parametrize(("kind", "bad"), [("SQRT", -1), ("LOG", -1)])
def test_a_nan_made_inside_the_graph_is_found(kind, bad):
    x = np.linspace(1, 2, 10_000, dtype=np.float32).reshape(2, -1)
    x[1, -1] = bad
    with pytest.warns(jaxrt.JaxrtWarning, match=f"tensor '{kind}' in record 1"):
        ranges = jaxrt.calibrate(chain(5000, kind, "NEG"), x)
    with np.errstate(invalid="ignore"):
        y = getattr(np, kind.lower())(x)
    np.testing.assert_allclose(table(ranges), expected_table(x, y, -y), atol=1e-6)


def test_a_nan_from_overflow_is_found():
    b = Builder()
    x = b.input((1, 5000))
    square = b.op("MUL", [x, x])
    model = b.model(b.op("SUB", [square, b.op("ABS", [square])], out=b.tensor(name="difference")))
    data = np.ones((1, 5000), np.float32)
    data[0, -1] = 1e25
    with pytest.warns(jaxrt.JaxrtWarning, match="'difference' in record 0"):
        ranges = jaxrt.calibrate(model, data)
    assert table(ranges)[0, 1:].tolist() == [[1, 1], [1, 1], [0, 0]]
    assert ranges.left_out.tolist() == [[0, 0, 0], [0, 1, 0], [0, 1, 0], [1, 0, 0]]


def test_a_tensor_that_is_all_nan_is_an_error():
    with pytest.raises(jaxrt.DataError, match="every value is NaN in tensor 'SQRT' in record 2"):
        jaxrt.calibrate(chain(2, "SQRT", "NEG"), np.float32([[1, 2], [3, 4], [-1, -2]]))


def test_many_unusual_records_in_a_row_lose_none():
    x = np.arange(60, dtype=np.float32).reshape(20, 3)
    x[3:15, 0] = -np.inf
    x[7] = LOWEST, np.inf, -np.inf
    ranges = jaxrt.calibrate(chain(3, "ABS"), x, batch_size=2)
    np.testing.assert_array_equal(table(ranges), expected_table(x, np.abs(x)))
    assert np.isnan(ranges.minima[7, 0])
    assert ranges.records.tolist() == list(range(20))


def test_masks_and_paddings_need_no_second_compile(compiles):
    b = Builder()
    mask, widths = np.float32([0, LOWEST, 0]), np.int32([[0, 0], [1, 1]])
    x = b.input((1, 3))
    masked = b.op("RESHAPE", [b.op("ADD", [x, mask]), np.int32([3, 1])])
    padded = [b.op("PADV2", [x, widths, np.float32([value])]) for value in (-np.inf, 9)]
    model = b.model(
        masked, *padded, b.op("PAD", [x, widths]), b.op("PAD", [x, 0 * widths]), b.op("RELU6", [x])
    )
    ranges = jaxrt.calibrate(model, np.float32([[2, 1, 7]]))
    assert table(ranges)[0].tolist() == [[1, 7], [2, 7], [2, 7], [1, 7], [1, 9], [0, 7], [1, 7], [1, 6]]
    assert ranges.left_out[1:4].tolist() == [[0, 0, 1], [0, 0, 1], [0, 2, 0]]
    assert len(compiles) == 1


@pytest.fixture
def compiles():
    seen = []

    def listener(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listener)


@pytest.mark.parametrize("batch_size", [1, 4, 34, None])
def test_a_short_last_batch_is_not_compiled_again_or_counted(batch_size, compiles):
    x = np.random.default_rng(0).uniform(1, 2, (37, 8)).astype(np.float32)
    model = chain(8, "NEG")
    ranges = jaxrt.calibrate(model, iter(x[:, None]), batch_size=batch_size)
    np.testing.assert_array_equal(table(ranges), expected_table(x, -x))
    jaxrt.calibrate(model, iter(x[:3, None]), batch_size=batch_size)
    assert len(compiles) == 1


def test_records_may_differ_in_shape_or_be_empty():
    b = Builder()
    model = b.model(b.op("NEG", [b.input((2, -1))]))
    records = [np.arange(2 * n, dtype=np.float32).reshape(2, n) for n in (1, 3, 0, 3)]
    np.testing.assert_array_equal(
        table(jaxrt.calibrate(model, records)), expected_table(records, [-r for r in records])
    )


def test_integers_booleans_and_weights_get_their_extremes():
    b = Builder()
    ids = b.input((1, 2), np.int64)
    weights = b.op("DEQUANTIZE", [np.arange(100, dtype=np.float16)], out=b.tensor((100,)))
    model = b.model(b.op("LESS", [ids, np.int64(5)], out=b.tensor((1, 2), bool)), weights)
    ranges = jaxrt.calibrate(model, np.int64([[-(2**40), 3], [4, 9]]))
    assert table(ranges).tolist() == [[[-(2**40), 3], [0, 99], [1, 1]], [[4, 9], [0, 99], [0, 1]]]


def test_new_weights_give_new_ranges():
    b = Builder()
    model = b.model(b.op("MUL", [b.input((1, 2)), b.constant(np.float32([2, 3]), name="w")]))
    x = np.ones((1, 2), np.float32)
    before, after = (jaxrt.calibrate(m, x) for m in (model, model.with_params({"w": [4, LOWEST]})))
    assert (table(before)[0, 1].tolist(), table(after)[0, 1].tolist()) == ([2, 3], [4, 4])
    assert before.fingerprint != after.fingerprint


def test_refusals():
    x = np.ones((1, 2), np.float32)
    with pytest.raises(jaxrt.DataError, match="no record"):
        jaxrt.calibrate(chain(2), iter([]))
    with pytest.raises(jaxrt.JaxrtError, match="batch size"):
        jaxrt.calibrate(chain(2), x, batch_size=0)
    if jax.default_backend() == "cpu":
        with pytest.raises(jaxrt.JaxrtError, match="no GPU"):
            jaxrt.calibrate(chain(2), x, device="gpu")


def test_a_nan_that_a_softmax_makes_from_modest_values_is_counted():
    b = Builder()
    model = b.model(b.op("SOFTMAX", [b.input((1, 5000))], "SoftmaxOptions", beta=-1.0))
    x = np.zeros((1, 5000), np.float32)
    x[0, 7] = -200
    with pytest.warns(jaxrt.JaxrtWarning, match="1 NaN"):
        assert table(jaxrt.calibrate(model, x))[0, 1].tolist() == [0, 0]
