"""Fresh processes on chosen cores, and contenders timed in turn. The process that asks never loads JAX."""

import multiprocessing
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

CORES = sorted(os.sched_getaffinity(0))
ONE_CORE, TWO_CORES = CORES[-1:], CORES[-2:]
JAXRT = Path(sysconfig.get_path("scripts"), "jaxrt")
_SETTINGS = {"JAX_PLATFORMS": "cpu"}
UNCACHED = _SETTINGS | {"JAX_ENABLE_COMPILATION_CACHE": "false"}


@contextmanager
def _pinned(cores: Sequence[int]) -> Iterator[None]:
    """A process started meanwhile is pinned from its first instruction, before any library counts cores."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _set_up(settings: Mapping[str, str]) -> None:
    os.environ.update(settings)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # peers print; stdout is for the report


class Worker(ProcessPoolExecutor):
    """One fresh process. If it crashes, calls raise BrokenProcessPool."""

    def __init__(self, cores: Sequence[int], settings: Mapping[str, str] = _SETTINGS) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"), _set_up, (settings,))
        with _pinned(cores):
            self.call(os.getpid)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.submit(function, *arguments).result()


class Contender(NamedTuple):
    """`prepare(*arguments)` runs once in the worker, off the clock, and returns the work to time."""

    worker: Worker
    prepare: Callable[..., Callable[[], Any]]
    arguments: tuple[Any, ...]
    records: int = 1  # in one pass

    def seconds(self) -> float:
        return self.worker.call(_timed, self.prepare, self.arguments) / self.records


@cache
def _prepared(prepare: Callable[..., Callable[[], Any]], arguments: tuple[Any, ...]) -> Callable[[], Any]:
    work = prepare(*arguments)
    work()  # compiles, packs weights and fills caches, for us and for the peers alike
    return work


def _timed(prepare: Callable[..., Callable[[], Any]], arguments: tuple[Any, ...]) -> float:
    work = _prepared(prepare, arguments)
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def race(contenders: Mapping[str, Contender], repeats: int) -> dict[str, float]:
    """Each one's best time for a record. They take turns, so that a slow spell of the machine hits all."""
    rounds = [{name: contender.seconds() for name, contender in contenders.items()} for _ in range(repeats)]
    return {name: min(times[name] for times in rounds) for name in contenders}


class Usage(NamedTuple):
    seconds: float
    peak_bytes: int


@contextmanager
def command(words: Sequence[Any], cores: Sequence[int], cache: Path | str) -> Iterator[Callable[[], Usage]]:
    """Starts a command, with that compile cache if it is jaxrt, and gives the function that waits for it."""
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {"JAXRT_CACHE": str(cache), "JAX_PLATFORMS": "cpu"}
    line = list(map(str, words))

    def wait() -> Usage:
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"{' '.join(line)} exited with {process.returncode}: {log.read()}")
        return Usage(seconds, 1024 * usage.ru_maxrss)

    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        with _pinned(cores):
            process = subprocess.Popen(line, env=environment, stdout=log, stderr=log)
        with process:
            yield wait
