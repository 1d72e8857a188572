from pathlib import Path

import numpy as np
import pytest

import jaxrt
from jaxrt.accuracy.blocks.checkpoint import open_checkpoint


def stopped(path, job, *names):
    with pytest.raises(KeyboardInterrupt), open_checkpoint(path, job) as checkpoint:
        for name in names:
            checkpoint.kept(name, lambda: [np.arange(3), np.float32(0.5)])
        raise KeyboardInterrupt


def test_only_the_same_job_finds_its_steps(tmp_path):
    path = tmp_path / "kept"
    stopped(path, "first", "a", "b")
    stopped(path, "first", "c")
    with pytest.raises(KeyboardInterrupt), open_checkpoint(path, "first") as checkpoint:
        assert list(checkpoint.steps) == ["a", "b", "c"]
        assert [x.tolist() for x in checkpoint.kept("b", None)] == [[0, 1, 2], 0.5]
        raise KeyboardInterrupt
    with open_checkpoint(path, "second") as checkpoint:
        assert not checkpoint.steps
    assert not list(tmp_path.iterdir())


def test_a_run_that_finished_nothing_leaves_nothing(tmp_path):
    stopped(tmp_path / "kept", "job")
    assert not list(tmp_path.iterdir())


def test_another_file_in_its_place_is_left_alone(tmp_path):
    (path := Path(tmp_path, "kept")).write_text("my notes")
    with pytest.raises(jaxrt.DataError, match="something else"), open_checkpoint(path, "job"):
        pass
    assert path.read_text() == "my notes"
