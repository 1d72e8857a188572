"""One process, with many threads or many models."""

import gc
import os
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from builder import Builder
from long_runs import VALUES, contents, scaling

import jaxrt
from jaxrt.circle import serialize_graph
from jaxrt.runtime.model import executable_of


def at_once(*jobs):
    barrier = threading.Barrier(len(jobs))

    def run(job):
        barrier.wait()
        return job()

    # Each thread is to compile, and none to read what another has half written to the tests' cache.
    least = jax.config.jax_persistent_cache_min_compile_time_secs
    jax.config.update("jax_persistent_cache_min_compile_time_secs", np.inf)
    try:
        with ThreadPoolExecutor(len(jobs)) as pool:
            return list(pool.map(run, jobs))
    finally:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", least)


def test_threads_share_one_fresh_model_and_each_has_its_own(tmp_path):
    shared, filters = scaling(3), list(warnings.filters)

    def work(number):
        factor, model = (3, shared) if number else (5, scaling(5))
        values, path = VALUES * np.float32(number + 1), tmp_path / f"{number}.h5"
        jaxrt.calibrate(model, values, batch_size=4, checkpoint=f"{path}.checkpoint").save(path)
        assert jaxrt.Ranges.load(path).series("y")[1].tolist() == (values * factor).max(axis=(1, 2)).tolist()
        np.testing.assert_array_equal(model(values[0])[0], values[0] * factor)
        model.save(tmp_path / "m.circle")  # all to one name
        assert len(jaxrt.load(tmp_path / "m.circle").inputs) == 1

    at_once(*(lambda number=number: work(number) for number in range(4)))
    assert warnings.filters == filters and len(os.listdir(tmp_path)) == 9


@pytest.mark.slow
def test_threads_quantize_and_compare_as_one_alone_does():
    def work(model):
        quantized = jaxrt.quantize(model, VALUES)
        return serialize_graph(quantized.graph), jaxrt.compare(model, quantized, VALUES).to_json()

    shared = scaling()
    assert at_once(lambda: work(shared), lambda: work(shared)) == [work(shared)] * 2


def test_64_bit_settings_and_warnings_stay_with_their_thread():
    b = Builder()
    wide, narrow = b.model(b.op("ADD", [b.input((1,), np.int64), np.int64([2**40])], "AddOptions")), scaling()
    spoilt = VALUES.copy()
    spoilt[7, 0, 0] = np.nan

    def with_wide():
        for number in range(30):
            assert wide(np.int64([number]))[0].tolist() == [2**40 + number]
        return jaxrt.calibrate(wide, [(np.int64([2**40]),)]).maxima.tolist()

    def with_narrow(is_enabled, values):
        with jax.enable_x64(is_enabled):
            for _ in range(30):
                assert narrow(values[0])[0].dtype == np.float32
                assert jax.numpy.arange(1).dtype == (np.int64 if is_enabled else np.int32)
            return contents(jaxrt.calibrate(narrow, values, histograms=True))

    with pytest.warns(jaxrt.JaxrtWarning, match="left 2 NaN values .* record 7") as caught:
        maxima, enabled, disabled, _ = at_once(
            with_wide,
            lambda: with_narrow(True, VALUES),
            lambda: with_narrow(False, VALUES),
            lambda: with_narrow(False, spoilt),
        )
    assert maxima == [[2**40, 2**41]] and enabled == disabled and len(caught) == 1


def dense(number, size):
    b = Builder()
    operands = [b.input((1, size)), np.full((size, size), number + 1, np.float32), None]
    return b.model(b.op("FULLY_CONNECTED", operands, "FullyConnectedOptions", out=b.tensor((1, size))))


def test_a_model_is_freed_when_it_is_dropped_without_waiting_for_the_collector(tmp_path):
    model, threads = dense(0, 6), set(threading.enumerate())
    held = [weakref.ref(item) for item in (model, executable_of(model), model.graph, *model.params.values())]
    gc.disable()
    try:
        model(VALUES[0])
        jaxrt.calibrate(model, VALUES, channels=True, checkpoint=tmp_path / "c")
        jaxrt.compare(model, model, VALUES, outputs_only=True)
        del model
        assert [reference() for reference in held] == [None] * 4
    finally:
        gc.enable()
    assert not [thread for thread in set(threading.enumerate()) - threads if thread.name.startswith("jaxrt")]


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/statm"), reason="reads Linux's figures")
def test_a_hundred_models_leave_nothing_behind():
    def after(rounds):
        for number in range(rounds):
            jaxrt.calibrate(dense(number, 1000), np.ones((2, 1000), np.float32))
        with open("/proc/self/statm") as file:
            resident = int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE")
        gc.collect()
        return np.array([resident, len(gc.get_objects()), len(jax.live_arrays())])

    before = after(10)
    resident, objects, arrays = after(100) - before
    assert resident < 80e6 and objects < 1000 and arrays <= 0  # their weights come to 400 MB
