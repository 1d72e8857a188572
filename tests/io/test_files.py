"""Outputs appear whole or not at all, whatever stops the writer."""

import errno
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import long_runs  # noqa: F401 (makes Ctrl-C work)
import pytest

from jaxrt import JaxrtError
from jaxrt.io import scratch
from jaxrt.io.files import (
    atomic_path,
    check_inputs,
    check_output,
    command_scope,
    exclusive,
    temporary_folder,
    together,
)
from jaxrt.io.signals import check_signals, interruptible, uninterrupted

WRITER = """
import select, signal, sys
from jaxrt.io.files import atomic_path
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts without it
with atomic_path(sys.argv[1]) as path:
    path.write_text("half")
    print(flush=True)
    while not select.select([sys.stdin], [], [], 0.05)[0]:
        pass  # Python acts on a signal that comes just before a blocking call only once that returns
"""

FULL_DISK = """
import resource, numpy as np
from jaxrt import JaxrtError
from jaxrt.io.files import atomic_path
from jaxrt.io.hdf5.output import hdf5_output
for limit in (0, 100, 3000, 100_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    try:
        with atomic_path("out") as path, hdf5_output(path, "w") as (file, _):
            for number in range(100):
                file[str(number)] = np.full(300, number)
            file.flush()
            assert all((file[str(number)][()] == number).all() for number in range(100))
    except JaxrtError as error:
        print(error)
"""


@pytest.fixture(autouse=True)
def out(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("out").write_text("earlier")
    return Path("out")


def write(path, text="new"):
    with atomic_path(path) as partial:
        partial.write_text(text)


def writer(path):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen([sys.executable, "-c", WRITER, path], **pipes)
    process.stdout.readline()
    return process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_earlier_output_and_nothing_else(out, number):
    with writer("out") as process:
        process.send_signal(number)
        assert process.wait(60) == -number
    assert os.listdir() == ["out"] and out.read_text() == "earlier"


def test_what_a_kill_leaves_is_swept_but_a_live_writers_file_is_not(out):
    for name in ("other", "out", "out"):
        with writer(name) as process:
            process.kill()
    assert out.read_text() == "earlier" and len(list(Path().glob(".out.*partial"))) == 1
    with writer("out") as process:
        write("out")
        assert len(list(Path().glob(".*partial"))) == 2  # another output's may be from another machine
        for path in [*Path().glob(".*/*"), *Path().glob(".*")]:
            os.utime(path, (0, 0))
        write("out")
        process.stdin.close()
        assert process.wait() == 0
    assert os.listdir() == ["out"] and out.read_text() == "half"


def test_without_locks_only_age_tells_leftovers(out, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "no locks")

    monkeypatch.setattr(scratch.fcntl, "flock", refuse)
    with atomic_path("out") as first:
        first.write_text("first")
        write("other")
        scratch.sweep(out.resolve(), scratch.scratches_in(Path()))
    assert sorted(os.listdir()) == ["other", "out"] and out.read_text() == "first"
    with scratch.scratch_beside(out) as left:
        for path in (*left.parent.iterdir(), left.parent):
            os.utime(path, (0, 0))
        write("other")
        assert not left.parent.exists()


def test_a_new_output_has_the_usual_permissions(out):
    write("new")
    assert Path("new").stat().st_mode == out.stat().st_mode


def test_hdf5_on_a_full_disk_is_an_error_and_no_crash(out):
    done = subprocess.run([sys.executable, "-c", FULL_DISK], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == ["cannot write 'out': File too large"] * 4
    assert os.listdir() == ["out"] and out.read_text() == "earlier"


def test_outputs_that_go_together_appear_together(out):
    with pytest.raises(JaxrtError, match="does not exist"), together():
        write("out")
        write("missing/second")
    assert os.listdir() == ["out"] and out.read_text() == "earlier"
    with together():
        write("out")
        write("second")
        assert out.read_text() == "earlier"
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"out": "new", "second": "new"}


@pytest.mark.parametrize(
    ("path", "source", "problem"),
    [
        ("out", "soft", "another purpose"),
        ("soft", "out", "another purpose"),
        ("hard", "out", "another purpose"),
        ("new", "data/../new", "another purpose"),
        ("data/inner/new", "data", "inside 'data'"),
        ("door/new", "data", "inside 'data'"),
        ("data", None, "is a folder"),
        ("new/", None, "is a folder"),
        ("out/new", None, "does not exist"),
        ("pipe", None, "not a regular file"),
        ("loop", None, "symbolic links"),
        ("x" * 300, None, "too long"),
    ],
)
def test_an_output_is_refused_beforehand(path, source, problem):
    os.makedirs("data/inner")
    os.link("out", "hard")
    os.mkfifo("pipe")
    for name, target in {"soft": "out", "door": "data/inner", "loop": "loop"}.items():
        os.symlink(target, name)
    with pytest.raises(JaxrtError, match=problem):
        check_output(path, [source])


def test_a_command_remembers_its_outputs_until_it_ends():
    with command_scope():
        check_output("out")
        with pytest.raises(JaxrtError, match=r"it is '\./out', which holds input records"):
            check_inputs(["missing", "./out"])
    check_inputs(["out"])


def test_only_one_run_at_a_time_has_a_file():
    with exclusive("out"), pytest.raises(JaxrtError, match="another run is writing"), exclusive("./out"):
        pass
    with exclusive("out"), temporary_folder() as folder:
        (folder / "step").write_text("")
    assert os.listdir() == ["out"] and not folder.exists()


def test_a_signal_waits_for_what_must_not_be_interrupted():
    steps, before = [], [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)]

    @uninterrupted
    def delicate():
        signal.raise_signal(signal.SIGINT)
        steps.append("whole")

    with pytest.raises(KeyboardInterrupt), interruptible():
        delicate()
        check_signals()
        steps.append("too far")
    assert steps == ["whole"] and before == [signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM)]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_signal_that_is_lost_in_a_finalizer_still_stops_the_output(out):
    class Finalized:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt), atomic_path("out") as partial:
        partial.write_text("new")
        Finalized()
    assert out.read_text() == "earlier"


def test_a_callers_own_handler_stays_and_any_thread_can_write(out):
    before = signal.signal(signal.SIGTERM, print)
    try:
        with interruptible():
            assert signal.getsignal(signal.SIGTERM) is print
    finally:
        signal.signal(signal.SIGTERM, before)
    thread = threading.Thread(target=write, args=["out"])
    thread.start()
    thread.join()
    assert out.read_text() == "new"
