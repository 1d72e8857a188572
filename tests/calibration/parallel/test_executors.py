import multiprocessing
import os
import signal
import socket
import sys
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from builder import Builder

import jaxrt
from jaxrt.calibration.parallel.cluster import cluster_executor
from jaxrt.cli.main import main
from jaxrt.io.snapshots import Watch

pytestmark = pytest.mark.filterwarnings("error::jaxrt.JaxrtWarning")
VALUES = np.random.default_rng(0).normal(size=(1500, 1, 6)).astype(np.float32)


def calibrate(model, data, executor):
    return jaxrt.calibrate(model, data, executor=executor)


@pytest.fixture(scope="module")
def model():
    b = Builder()
    return b.model(b.op("RELU", [b.input((1, 6), name="x")], out=b.tensor((1, 6), name="y")))


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.fixture
def stored(tmp_path):
    np.save(tmp_path / "x.npy", VALUES)
    return tmp_path / "x.npy"


class Watched(Executor):
    """Shows each task to `watch`, which may return another."""

    def __init__(self, inner, watch=lambda task: None):
        self.inner, self.watch, self.tasks = inner, watch, []

    def submit(self, function, task):
        self.tasks.append(task)
        return self.inner.submit(function, self.watch(task) or task)


def assert_measures(ranges, values):
    both = np.concatenate([values, np.maximum(values, 0)], axis=1)
    np.testing.assert_array_equal(ranges.records, np.arange(len(values)))
    np.testing.assert_array_equal(ranges.minima, np.nanmin(both, axis=2))
    np.testing.assert_array_equal(ranges.maxima, np.nanmax(both, axis=2))


def test_threads_share_the_callers_model(model, stored):
    with ThreadPoolExecutor(3) as pool:
        watched = Watched(pool)
        for data in (stored, VALUES, iter(VALUES)):
            assert_measures(calibrate(model, data, watched), VALUES)
    assert not any(task.job for task in watched.tasks)


def test_processes_read_stored_records_themselves_and_keep_the_model(model, stored, processes, monkeypatch):
    processes.submit(os.getpid).result()  # it starts in another directory
    monkeypatch.chdir(stored.parent)
    watched = Watched(processes)
    assert_measures(calibrate(model, stored.name, watched), VALUES)
    assert not any(task.held for task in watched.tasks)
    assert len(watched.tasks) > 20 and 1 <= sum(task.job is not None for task in watched.tasks) <= 4


def test_an_iterator_is_read_only_a_little_ahead(model):
    taken, lead, done = [0], [], []

    def records():
        for _ in range(400):
            taken[0] += 25
            yield VALUES[:25]

    class Immediate(Executor):
        def submit(self, function, task):
            lead.append(taken[0] - task.stop)
            done.append(Future())
            done[-1].set_result(function(task))
            return done[-1]

    assert_measures(calibrate(model, records(), Immediate()), np.tile(VALUES[:25], (400, 1, 1)))
    assert len(lead) == 40 and max(lead) < 1000


def test_a_workers_warnings_and_first_error_reach_the_caller(model, processes):
    values = VALUES.copy()
    values[[700, 1400], 0, 0] = np.nan
    with pytest.warns(jaxrt.JaxrtWarning, match="left 4 NaN .* tensor 'x' in record 700$") as caught:
        ranges = calibrate(model, values, processes)
    assert len(caught) == 1 and ranges.left_out[0, 0] == 2
    assert_measures(ranges, values)
    values[[130, 200]] = np.nan
    with pytest.raises(jaxrt.DataError, match="every value is NaN in tensor 'x' in record 130"):
        calibrate(model, values, processes)


@pytest.mark.parametrize("there", [VALUES[:-1], VALUES + 1, None])
def test_a_worker_that_sees_other_data_is_refused(model, stored, processes, there, monkeypatch):
    monkeypatch.setattr(Watch, "check", lambda *_: None)  # as if only the worker's copy changed

    def swap(task):
        if task.job and not any(earlier.job for earlier in watched.tasks[:-1]):
            stored.unlink()
            if there is not None:
                np.save(stored, there)

    watched = Watched(processes, swap)
    with pytest.raises(jaxrt.DataError, match=r"the worker on .*x\.npy.* must see the same data"):
        calibrate(model, stored, watched)


def test_a_worker_of_another_version_is_refused(model, processes):
    def older(task):
        return task.job and replace(task, job=("0.0.1", task.job[1]))

    with pytest.raises(jaxrt.JaxrtError, match=r"the caller has 0\.0\.1"):
        calibrate(model, VALUES, Watched(processes, older))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_executors_that_cannot_work_are_explained(model):
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    with pool, pytest.raises(jaxrt.JaxrtError, match="spawn"):
        calibrate(model, VALUES, pool)
    with pytest.raises(jaxrt.JaxrtError, match=r"failed on records 0 to 63 .*after shutdown"):
        calibrate(model, VALUES, pool)
    with pytest.raises(jaxrt.JaxrtError, match="get_executor"):
        calibrate(model, VALUES, "threads")


def test_a_missing_dask_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(jaxrt.JaxrtError, match="`cluster` extra"), cluster_executor("tcp://127.0.0.1:0"):
        pass


def test_a_scheduler_that_does_not_answer_is_named():
    pytest.importorskip("distributed")
    import dask

    with socket.socket() as taken, dask.config.set({"distributed.comm.timeouts.connect": "1s"}):
        taken.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(jaxrt.JaxrtError, match=f"no Dask scheduler answers at '{address}'"):
            cluster_executor(address).__enter__()


@pytest.mark.slow
def test_a_dask_worker_killed_mid_run_changes_nothing(model, stored, tmp_path, capsys):
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            local_directory=tmp_path,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
        cluster_executor(cluster.scheduler_address) as executor,
    ):
        ids, killed = client.run(os.getpid), []

        def kill_a_busy_one(task):
            if task.start >= len(VALUES) // 4 and not killed:
                for address in [address for address, keys in client.processing().items() if keys][:1]:
                    os.kill(ids[address], signal.SIGKILL)
                    killed.append(address)

        ranges = calibrate(model, stored, Watched(executor, kill_a_busy_one))
        assert killed and killed[0] not in client.nthreads()

        model.save(tmp_path / "m.circle")
        words = ["calibrate", tmp_path / "m.circle", "--data", stored, "--limit", 9, "-o", tmp_path / "o.h5"]
        assert main([*map(str, words), "--cluster", cluster.scheduler_address]) == 0
    assert " worker(s) in " in capsys.readouterr().err
    assert_measures(jaxrt.Ranges.load(tmp_path / "o.h5"), VALUES[:9])
    assert_measures(ranges, VALUES)
    serial = jaxrt.calibrate(model, stored)
    assert (ranges.columns, ranges.fingerprint) == (serial.columns, serial.fingerprint)
