"""Results are those of the values at the call, and a model is what its file held when it was loaded."""

import pickle
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from builder import Builder
from jaxrt.converters.tza import read_tza, write_tza

import jaxrt
from jaxrt.circle import serialize_graph
from jaxrt.graph import Quantization

SIZE = 512  # JAX runs a smaller model before the call returns
ONES = np.ones((1, SIZE), np.float32)


def dense(factor=2, size=SIZE):
    """factor * x"""
    b = Builder()
    operands = [b.input((1, size), name="x"), b.constant(np.eye(size, dtype="f") * factor, name="w"), None]
    hidden = b.op("FULLY_CONNECTED", operands, "FullyConnectedOptions", out=b.tensor((1, size), name="h"))
    operands = [hidden, b.constant(np.eye(size, dtype="f"), name="v"), None]
    return b.model(
        b.op("FULLY_CONNECTED", operands, "FullyConnectedOptions", out=b.tensor((1, size), name="y"))
    )


def aligned(shape):
    """JAX uses such an array in place."""
    memory = np.zeros(4 * int(np.prod(shape)) + 64, np.uint8)
    return np.ndarray(shape, np.float32, memory.data, -memory.ctypes.data % 64)


def refilled(shape, count):
    buffer = aligned(shape)
    for number in range(count):
        buffer[...] = number
        yield buffer
    buffer[...] = -1


class Wrapper:
    """Shares its memory as a PyTorch tensor does."""

    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def __array__(self, dtype=None, copy=None):
        return self.array


@pytest.fixture(scope="module")
def model():
    return dense()


CALLS = {
    "position": lambda m, x: m(x)[0],
    "name": lambda m, x: m(x=x)[0],
    "wrapper": lambda m, x: m(Wrapper(x))[0],
    "activations": lambda m, x: m.activations(x)["h"],
    "step": lambda m, x: m.step(None, x)[1][0],
    "patched input": lambda m, x: m.patch({"y": lambda y: y}, x)[0],
    "replacement": lambda m, x: m.patch({"x": x}, ONES)[0],
    "returned replacement": lambda m, x: m.patch({"x": lambda _: x}, ONES)[0],
    "cut": lambda m, x: m.cut(outputs="h")(x)[0],
    "vmap": lambda m, x: jax.vmap(m)(x[None])[0],
    "jvp": lambda m, x: jax.jvp(m, (x,), (ONES,))[0][0],
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_refilled_input_gives_the_result_of_each_call(model, call):
    busy = jax.jit(lambda x: x @ x @ x)  # so that the model's work waits, as behind a large one's
    slow = model.with_params({"w": model.params["w"]})
    results = []
    for buffer in refilled((1, SIZE), 20):
        slow = slow.with_params({"v": busy(slow.params["v"])})
        results.append(call(slow, buffer))
    assert [np.unique(result).tolist() for result in results] == [[2 * n] for n in range(20)]


def test_refilled_state_and_weights_keep_the_values_at_the_call(model):
    b = Builder()
    state = b.tensor((SIZE, SIZE), name="s", is_variable=True)
    operands = [state, b.input((SIZE, SIZE))]
    stateful = b.model(b.op("BATCH_MATMUL", operands, "BatchMatMulOptions", out=b.tensor((SIZE, SIZE))))
    eye = jax.numpy.eye(SIZE)
    results = [stateful.step({"s": buffer}, eye)[1][0] for buffer in refilled((SIZE, SIZE), 20)]
    assert [np.unique(result).tolist() for result in results] == [[n] for n in range(20)]
    models = [model.with_params({"w": Wrapper(buffer)}) for buffer in refilled((SIZE, SIZE), 3)]
    assert [np.unique(m.params["w"]).tolist() for m in models] == [[0], [1], [2]]


class Reader:
    """A stack of records on disk, which reads each slice into one buffer."""

    shape, dtype, ndim = (40, 1, 8), np.dtype("f"), 3

    def __init__(self):
        self.buffer = aligned(self.shape)

    def __array__(self, dtype=None, copy=None):
        return self[0:40]

    def __getitem__(self, rows):
        self.buffer[: rows.stop - rows.start] = np.arange(rows.start, rows.stop)[:, None, None]
        return self.buffer[: rows.stop - rows.start]


def test_a_loader_may_reuse_its_batch():
    small, kept = dense(size=8), np.arange(40, dtype="f")[:, None, None] * np.ones((1, 8), "f")
    for data in (refilled((1, 8), 40), Reader()):
        assert jaxrt.calibrate(small, data, batch_size=4).series("y")[1].tolist() == list(range(0, 80, 2))
    quantized = jaxrt.quantize(small, kept)
    assert serialize_graph(jaxrt.quantize(small, refilled((1, 8), 40)).graph) == serialize_graph(
        quantized.graph
    )
    found, expected = (
        jaxrt.compare(small, quantized, data).to_json() for data in (refilled((1, 8), 40), kept)
    )
    assert found == expected


@pytest.mark.slow
def test_a_twin_takes_a_refilled_input(model):
    kept = np.arange(20, dtype="f")[:, None, None] * ONES
    twin = jaxrt.Twin(jaxrt.quantize(model, kept, effort="none", force=True))
    found = [twin(buffer)[0] for buffer in refilled((1, SIZE), 20)]
    np.testing.assert_array_equal(found, [twin(record)[0] for record in kept])


EDITS = {
    "set": lambda params: params.__setitem__("w", 0),
    "delete": lambda params: params.__delitem__("w"),
    "update": lambda params: params.update(w=0),
    "merge": lambda params: params.__ior__({"w": 0}),
    "pop": lambda params: params.pop("w"),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_params_refuse_edits_and_their_copies_take_them(model, edit):
    with pytest.raises(jaxrt.JaxrtError, match="with_params"):
        edit(model.params)
    params = model.params
    for copy in (params.copy(), params | {}, jax.tree.map(abs, params), pickle.loads(pickle.dumps(params))):
        assert jax.tree.structure(copy) == jax.tree.structure(params)
        edit(copy)
        assert np.ndim(copy.get("w")) == 0 and params["w"].ndim == 2


def test_optax_trains_params():
    small, optimizer = dense(size=2), optax.sgd(0.25, momentum=0.9)
    params = small.params
    gradient = jax.grad(lambda chosen: small.with_params(chosen)(ONES[:, :2])[0].sum())(params)
    updates, _ = optimizer.update(gradient, optimizer.init(params), params)
    trained = small.with_params(optax.apply_updates(params, updates))
    np.testing.assert_array_equal(trained.params["w"], 2 * np.eye(2) - 0.25)


def test_a_numpy_leaf_that_is_edited_in_place_runs_calibrates_and_saves_alike(tmp_path):
    edited, x = jax.tree.map(np.array, dense(size=2)), ONES[:, :2]
    earlier = edited.with_params({})
    for expected in (2, 6):
        edited.save(tmp_path / "m.circle")
        for other in (edited, edited.cut(outputs="h"), jaxrt.load(tmp_path / "m.circle")):
            assert other(x)[0].tolist() == [[expected] * 2]
        assert jaxrt.calibrate(edited, [x]).series("y")[1].tolist() == [expected]
        edited.params["w"][...] *= 3
    assert earlier(x)[0].tolist() == [[2, 2]]


def test_ranges_do_not_outlive_the_weights_that_they_were_recorded_with():
    small = dense(size=2)
    recorded = jaxrt.embed(small, jaxrt.calibrate(small, [ONES[:, :2]]))
    assert recorded.with_params(small.params).graph.tensors[-1].quantization.max == (2,)
    trained = recorded.with_params({"w": 100 * np.eye(2)})
    assert not any(tensor.quantization for tensor in trained.graph.tensors)
    with pytest.raises(jaxrt.JaxrtError, match="range"):
        jaxrt.quantize(trained)


def test_a_quantized_model_refuses_training_but_not_jit_or_vmap():
    b, table = Builder(), Quantization((0.5,), (0,))
    x = b.op("QUANTIZE", [b.input((1, 2))], out=b.tensor((1, 2), np.int8, quantization=table))
    operands = [x, b.constant(np.int8([[4, 0], [0, 4]]), quantization=table), None]
    y = b.tensor((1, 2), np.int8, "y", quantization=table)
    b.op("FULLY_CONNECTED", operands, "FullyConnectedOptions", out=y)
    quantized, x = b.model(b.op("DEQUANTIZE", [y], out=b.tensor((1, 2)))), ONES[:, :2]

    def loss(m, x=x):
        return m(x)[0].sum()

    attempts = [
        lambda: jax.grad(loss)(quantized),
        lambda: jax.jit(jax.value_and_grad(loss))(quantized),
        lambda: jax.grad(jax.jit(loss))(quantized),
        lambda: jax.grad(lambda m: jax.vmap(m)(x[None])[0].sum())(quantized),
        lambda: jax.grad(lambda m: loss(m.with_loop_bound(3)))(quantized),
        lambda: jax.grad(lambda params: loss(quantized.with_params(params)))(quantized.params),
    ]
    for attempt in attempts:
        with pytest.raises(jaxrt.JaxrtError, match=r"no parameters to train.*jaxrt\.Twin"):
            attempt()
    assert jax.jit(loss)(quantized) == 4
    assert jax.vmap(loss, (None, 0))(quantized, np.stack([x, 2 * x])).tolist() == [4, 8]
    assert jax.grad(jax.jit(lambda a, m: a * loss(m)))(1.0, quantized) == 4
    exported = jax.export.export(jax.jit(loss))(quantized).serialize()
    assert jax.export.deserialize(exported).call(quantized) == 4


def test_a_loaded_model_or_archive_keeps_its_values_when_its_file_is_overwritten(tmp_path):
    path, archive = tmp_path / "m.circle", tmp_path / "w.tza"
    dense(2, 4).save(path)
    write_tza({"w": ONES}, archive)
    loaded, tensors = jaxrt.load(path), read_tza(archive)
    path.write_bytes(serialize_graph(dense(5, 4).graph))
    archive.write_bytes(bytes(archive.stat().st_size))
    assert loaded(ONES[:, :4])[0].tolist() == [[2] * 4]
    np.testing.assert_array_equal(tensors["w"], ONES)


@pytest.mark.slow
def test_a_loaded_model_outlives_a_file_that_got_shorter(model, tmp_path):
    model.save(tmp_path / "m.circle")
    code = "import jaxrt; m = jaxrt.load('m.circle'); open('m.circle', 'w'); print(m.params['w'].sum())"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"{2.0 * SIZE}\n")
