"""Each model is loaded anew, so only the folder can spare it a compile."""

from dataclasses import dataclass

import jax
import numpy as np
import pytest
from builder import Builder

import jaxrt
from jaxrt import limits
from jaxrt.graph import Quantization
from jaxrt.graph.batch import Batch
from jaxrt.ops.core.registry import KERNELS
from jaxrt.runtime import cache_keys, compiled, disk_cache, runner
from jaxrt.runtime.cache_keys import key_of
from jaxrt.runtime.frame import Hook

X = np.float32([[1, -2], [3, 5], [-7, 4]])
WEIGHTS = np.float32([[1, 2], [3, -4]])


@pytest.fixture
def traces(tmp_path, monkeypatch):
    """Turns the cache on, and lists the programs that are traced."""
    seen, evaluate = [], compiled.evaluate
    monkeypatch.setattr(compiled, "evaluate", lambda *given: seen.append(given[0]) or evaluate(*given))
    disk_cache.use_folder(tmp_path)
    yield seen
    disk_cache.use_folder(None)


def dense(weights=WEIGHTS, offset=1.0, activation="NONE", hoisted=False):
    b = Builder()
    x = b.input((1, 2))
    weights = b.op("TRANSPOSE", [b.constant(weights.T), np.int32([1, 0])]) if hoisted else weights
    y = b.op("FULLY_CONNECTED", [x, weights], "FullyConnectedOptions", fused_activation_function=activation)
    return b.model(b.op("ADD", [y, np.float32(offset)], "AddOptions"))


def outputs(model, records=X, hook=None, **options):
    settings = runner.RunOptions(batch_size=len(records), **options)
    running = runner.Runner(model, hook or Hook(), runner.outputs_of, settings)
    ((_, (found,)),) = running.stream([Batch(0, len(records), (records[:, None],))])
    return found[:, 0].tolist()


def test_other_weights_reuse_the_code_and_give_their_own_ranges(traces):
    for weights, is_traced in (WEIGHTS, True), (WEIGHTS, False), (3 * WEIGHTS.T, False):
        traces.clear()
        ranges = jaxrt.calibrate(dense(weights, hoisted=True), X, batch_size=3)
        assert len(traces) == 2 * is_traced  # the steps that read only weights are a program of their own
        assert ranges.maxima[:, -1].tolist() == (X @ weights.T + 1).max(axis=1).tolist()
        assert ranges.maxima[:, 1].tolist() == [weights.max()] * 3


def test_a_weight_that_changes_the_plan_gets_other_code(traces):
    jaxrt.calibrate(dense(), X, batch_size=3)
    with pytest.warns(jaxrt.JaxrtWarning, match="NaN"):
        ranges = jaxrt.calibrate(dense(np.float32([[np.nan, 1], [3, -4]])), X, batch_size=3)
    assert ranges.maxima[:, -1].tolist() == (X @ WEIGHTS[1] + 1).tolist()


def test_a_constant_an_option_or_a_shape_gets_other_code(traces):
    products = X @ WEIGHTS.T
    assert outputs(dense()) == (products + 1).tolist()
    assert outputs(dense(offset=2)) == (products + 2).tolist()
    assert outputs(dense(activation="RELU")) == (products.clip(0) + 1).tolist()
    assert outputs(dense(), X[:2]) == (products[:2] + 1).tolist()
    traces.clear()
    assert outputs(dense()) == (products + 1).tolist()
    assert not traces
    for options in {"plain": True}, {"precision": "bf16"}:
        outputs(dense(), **options)
    assert len(traces) == 2


def test_quantized_weights_and_scales_get_other_code(traces):
    for sign, scale in (1, 0.5), (-1, 0.5), (-1, 0.25):
        b = Builder()
        stored = b.constant(sign * WEIGHTS.astype(np.int8), quantization=Quantization((scale,), (0,)))
        weights = b.op("DEQUANTIZE", [stored], out=b.tensor((2, 2)))
        model = b.model(b.op("FULLY_CONNECTED", [b.input((1, 2)), weights], "FullyConnectedOptions"))
        assert outputs(model) == (sign * scale * X @ WEIGHTS.T).tolist()


def test_a_damaged_or_foreign_entry_is_replaced(traces, tmp_path):
    outputs(dense(offset=2))
    (other,) = tmp_path.iterdir()
    expected = outputs(dense())
    (entry,) = set(tmp_path.iterdir()) - {other}
    good = entry.read_bytes()
    flipped = bytearray(good)
    flipped[len(good) // 2] ^= 1
    for content in b"", good[:-1], flipped, other.read_bytes():
        entry.write_bytes(content)
        traces.clear()
        assert outputs(dense()) == expected == outputs(dense())
        assert len(traces) == 1


def test_a_folder_that_cannot_be_written_costs_only_the_entry(traces, tmp_path):
    tmp_path.rmdir()
    assert outputs(dense()) == (X @ WEIGHTS.T + 1).tolist()


def test_a_users_operator_or_hook_is_never_kept(traces, tmp_path, monkeypatch):
    @dataclass(frozen=True)
    class Own(Hook):
        pass

    outputs(dense(), hook=Own())
    b = Builder()
    y = b.op("CUSTOM:Erf", [b.input((1, 2))])  # which jaxrt has too
    monkeypatch.setitem(KERNELS, "CUSTOM:Erf", KERNELS["CUSTOM:Erf"])
    for factor in 2, 3:
        jaxrt.custom_operator("Erf")(lambda x, factor=factor: factor * x)
        assert outputs(b.model(y)) == (factor * X).tolist()
    assert not list(tmp_path.iterdir())


def test_edited_code_neither_finds_an_entry_nor_leaves_one(traces, tmp_path, monkeypatch):
    (source := tmp_path / "source" / "ops").mkdir(parents=True)
    monkeypatch.setattr(cache_keys, "_SOURCE", str(source.parent))
    for text in "a = 1", "a = 2":
        (source / "add.py").write_text(text)
        disk_cache.use_folder(tmp_path)
        outputs(dense())
    (source / "add.py").write_text("a = 3")  # while the process runs
    outputs(dense(offset=2))
    assert (len(traces), len(list(tmp_path.glob("program-*")))) == (3, 2)


def test_settings_limits_and_the_machine_are_in_the_key(monkeypatch):
    def key():
        return key_of(cache_keys.environment(tuple(jax.devices())))

    keys = [key()]
    assert key() == keys[0]
    with jax.enable_x64(True):
        keys.append(key())
    with limits.overridden({"loop_iterations": 5}):
        keys.append(key())
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    keys.append(key())
    monkeypatch.setattr(jax, "__version__", "another")
    keys.append(key())
    monkeypatch.setattr(cache_keys, "processor_digest", lambda: "another")
    keys.append(key())
    assert len(set(keys) - {None}) == len(keys)


def test_keys_tell_values_apart_and_refuse_what_they_cannot_see_into():
    long = np.zeros(5000)
    values = [0, 0.0, -0.0, False, "0", None, (), long, long.view(int), np.r_[long[:2500], 1, long[2501:]]]
    assert len({key_of(value) for value in values} - {None}) == len(values)
    assert [key_of(value) for value in (lambda: 0, dense, object(), [{1: set()}])] == [None] * 4
