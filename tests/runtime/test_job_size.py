import numpy as np
import pytest
from builder import Builder

import jaxrt
from jaxrt.backends.tiling import Tiling
from jaxrt.calibration import measuring
from jaxrt.runtime import job_size, runner
from jaxrt.runtime.frame import Freedom


def convolution(shape=(1, 32, 32, 32)):
    b = Builder()
    filters, out = np.ones((32, 3, 3, 32), np.float32), b.tensor(shape)
    return b.graph(b.op("CONV_2D", [b.input(shape), filters], "Conv2DOptions", out=out))


def test_a_job_is_brief_only_if_its_size_is_known_and_small():
    counts = 100, 100_000, None
    assert [job_size.job_of(convolution(), 0, n).is_brief for n in counts] == [True, False, False]
    assert not job_size.job_of(convolution((1, -1, -1, 32)), 0, 100).is_brief


@pytest.mark.parametrize(
    ("records", "seconds", "expected"),
    [
        (None, 0.001, Tiling(16, 4)),
        (None, 0.1, Tiling(16, 4, one_thread=False)),
        (5000, 0.1, Tiling(16, 4)),
        (600, 0.1, Tiling(8, 4)),
        (130, 0.1, Tiling(2, 2)),
        (63, 0.1, Tiling(1, 1, one_thread=False)),
        (63, 0.001, Tiling(16, 4)),
        (1, 0.001, Tiling(1, 1, one_thread=False)),
    ],
)
def test_each_of_many_cores_gets_work(monkeypatch, records, seconds, expected):
    monkeypatch.setattr(job_size, "core_count", lambda: 64)
    assert job_size.fitted(Tiling(16, 4), job_size.Job(records, seconds)) == expected


def test_a_shard_and_a_resumed_run_get_the_program_of_the_whole_job(monkeypatch, tmp_path):
    b, freedoms, optimize = Builder(), [], runner.optimize
    y = b.op("NEG", [b.input((1, 2))], out=b.tensor((1, 2)))
    records = np.arange(16, dtype=np.float32).reshape(8, 2)

    def spy(program, platform, freedom, **options):
        freedoms.append(freedom)
        return optimize(program, platform, freedom, **options)

    def stop():
        raise KeyboardInterrupt

    monkeypatch.setattr(runner, "optimize", spy)
    monkeypatch.setattr(job_size, "_VALUES", 15)  # so that seven records are a brief job, and eight are not
    jaxrt.calibrate(b.model(y), records[:7])
    jaxrt.calibrate(b.model(y), records, shard=(0, 4))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt), pytest.warns(match="first 4 rec"):
        patch.setattr(measuring, "check_signals", stop)
        jaxrt.calibrate(b.model(y), records, batch_size=4, checkpoint=tmp_path / "c")
    jaxrt.calibrate(b.model(y), records, batch_size=4, checkpoint=tmp_path / "c")
    assert freedoms == [Freedom.BYPASS, *[Freedom.ASSUME_FINITE] * 3]
