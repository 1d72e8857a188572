"""Stream batches of records through a model, keeping the device busy."""

import sys
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from .. import limits
from ..backends.devices import core_count, describe_device, find_devices, is_out_of_memory
from ..backends.tiling import GPU_CALLS, Tiling, choose_tiling, within_memory
from ..errors import DataError, JaxrtError, ModelError, UnsupportedError, warn
from ..graph.batch import Batch, Shapes
from ..io.signals import STOPS
from ..ops.core.registry import NeedsValues
from .compiled import Compiled, Finish, key_on_disk
from .evaluator import numerics
from .frame import Arguments, Check, Freedom, Hook, Result, fault_error
from .job_size import fitted, job_of
from .model import Model, cache_of, executable_of, host_params
from .passes.speed import optimize
from .program import Program, slots_read

PRECISIONS = {"float32": "highest", "tf32": "tensorfloat32", "bf16": "bfloat16"}


class Attempt(NamedTuple):
    batch: Batch
    values: Any  # `finish`'s arrays, stacked over the records; None if they could not run at all
    faults: dict[int, JaxrtError]  # by record. The values of these mean nothing


@dataclass(frozen=True)
class RunOptions:
    device: str | None = None
    batch_size: int | None = None
    carry_state: bool = False
    plain: bool = False  # leave out every rewrite that is there for speed
    precision: str = "float32"
    # Of the whole job, with its other shards and what a checkpoint holds. None if not known.
    total_records: int | None = None

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise JaxrtError(f"the precision is one of {', '.join(PRECISIONS)}, not {self.precision!r}")
        size = self.batch_size
        if size is not None and not (isinstance(size, int | np.integer) and size >= 1):
            raise JaxrtError(f"the batch size must be a whole number of at least 1, not {size!r}")


def _at_precision(program: Program, precision: str) -> Program:
    tensors = (tensor for s in program.bodies for tensor in program.graph.subgraphs[s].tensors)
    if precision != "float32" and any(tensor.is_quantized_activation for tensor in tensors):
        raise UnsupportedError(f"the precision {precision} would spoil this model's exact integer sums")
    return replace(program, precision=PRECISIONS[precision])


class Runner:
    """Compiled code is kept with the model, so `hook` and `finish` should compare equal when they are."""

    def __init__(
        self, model: Model, hook: Hook, finish: Finish, settings: RunOptions, extras: Any = None
    ) -> None:
        self._devices = find_devices(settings.device)
        self.device = self._devices[0]
        self._settings = settings
        self.state: dict[str, Any] = {}  # what `carry_state` hands to the next record
        self._tilings: dict[Shapes, Tiling] = {}
        self._fitting: set[tuple[Tiling, Shapes]] = set()
        executable = executable_of(model)
        self._job = job_of(executable.graph, executable.entry, settings.total_records)
        # The kernels for finite values take longer to compile than they would save a brief job.
        freedom = min(hook.freedom, Freedom.BYPASS) if self._job.is_brief else hook.freedom
        choices = hook, finish, freedom, settings.plain, settings.precision
        key = *choices, self._devices, limits.current()
        if key not in executable.cache:
            program = _at_precision(executable.program, settings.precision)
            if not settings.plain:
                program = optimize(program, self.device.platform, freedom, inference=True)
            disk_key = key_on_disk(executable, *choices)
            executable.cache[key] = Compiled(program, hook, finish, self._devices, disk_key)
        self._compiled: Compiled = executable.cache[key]
        self._compile_seconds = -self._compiled.batched.compile_seconds
        if extras is not None:
            self._shared = self._prepare(model, extras)
        else:
            if key not in cache_of(model):
                cache_of(model)[key] = self._prepare(model, None)
            self._shared = cache_of(model)[key]

    @property
    def compile_seconds(self) -> float:
        return self._compile_seconds + self._compiled.batched.compile_seconds

    def batch_size(self, shapes: Shapes) -> int:
        return self._tiling(shapes).size * len(self._devices)

    def stream(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, Any]]:
        """Each batch in order, whole or record by record, with `finish`'s arrays stacked over its records."""
        with closing(self.attempts(batches)) as attempts:
            for batch, values, faults in attempts:
                if faults:
                    raise faults[min(faults)]
                yield batch, values

    def attempts(self, batches: Iterable[Batch]) -> Generator[Attempt, None, None]:
        """Like `stream`, but it goes on after a record that the model cannot take.

        On a CPU every core works on a batch of its own, which scales better than sharing out each
        operator. On a GPU, one batch is copied while another runs. One more waits for a free worker.
        """
        workers = max(1, core_count() // len(self._devices)) if self.device.platform == "cpu" else GPU_CALLS
        started: deque[tuple[Batch, list[Future[Attempt]]]] = deque()
        pool = ThreadPoolExecutor(workers, "jaxrt")

        def finished(keep: int) -> Iterator[Attempt]:
            while len(started) > keep:
                batch, parts = started.popleft()
                yield _whole(batch, [part.result() for part in parts])

        try:
            for batch in batches:
                try:
                    together = self._compiles(batch)
                except (DataError, ModelError) as error:  # for these shapes; others may do
                    yield from finished(0)
                    yield _failed(batch, error)
                    continue
                if together:
                    parts = self._parts(batch, workers)
                    started.append((batch, [pool.submit(self._run_together, part) for part in parts]))
                yield from finished(workers if together else 0)
                if not together:
                    yield from map(self._run_alone, batch.normalized().split(1))
            yield from finished(0)
        finally:
            pool.shutdown(wait=not isinstance(sys.exception(), STOPS), cancel_futures=True)

    def _parts(self, batch: Batch, workers: int) -> list[Batch]:
        """A short batch is the last, or all there is, so share it out rather than leave cores idle."""
        tiling = self._tiling(batch.shapes)
        if batch.count >= tiling.size or len(self._devices) > 1:
            return [batch]
        return batch.split(tiling.width * -(-batch.count // (tiling.width * workers)))

    def _tiling(self, shapes: Shapes) -> Tiling:
        if shapes not in self._tilings:
            wanted = self._settings.batch_size
            size = wanted and -(-wanted // len(self._devices))
            tiling = choose_tiling(self._compiled.program.subgraph, shapes, self.device, size)
            if self.device.platform == "cpu" and not wanted:
                tiling = fitted(tiling, self._job)
            self._tilings[shapes] = tiling
        return self._tilings[shapes]

    def _prepare(self, model: Model, extras: Any) -> tuple[Arguments, Any]:
        """The constants that each record needs, and the hook's notes on those that operators compute."""
        started = time.perf_counter()
        setup, program = self._compiled.setup, self._compiled.program
        constants = executable_of(model).constants(host_params(model))
        notes = {}

        def arguments_of(program: Program) -> Arguments:
            read = slots_read(program.bodies)
            return Arguments({slot: value for slot, value in constants.items() if slot in read}, extras)

        with numerics(program):
            if (body := setup.program.bodies[program.entry]).steps:
                result = self._compiled.run_setup(jax.device_put(arguments_of(setup.program), self.device))
                for check in (check for check, failed in result.faults.items() if failed):
                    raise ModelError(str(fault_error(program, check)))
                constants |= dict(zip(body.outputs, result.outputs, strict=True))
                notes = result.notes
            constants |= self._compiled.laid_out(constants, self._compiled.batched.share)
            shared = jax.block_until_ready(self._compiled.batched.share((arguments_of(program), notes)))
        self._compile_seconds += time.perf_counter() - started
        return shared

    def _compiles(self, batch: Batch) -> bool:
        """Whether records of these shapes can run as a batch. Compiling here keeps Ctrl-C prompt."""
        compiled = self._compiled
        while compiled.traceable and not self._settings.carry_state:
            tiling = self._tiling(batch.shapes)
            try:
                with numerics(compiled.program):
                    code = compiled.batched.compile(self._shared, batch, tiling)
                if self._fits(code, batch, tiling):
                    return True
            except NeedsValues:
                compiled.traceable = False
            except jax.errors.JaxRuntimeError as error:
                self._halve(batch.shapes, tiling, error)
        return False

    def _fits(self, code: Any, batch: Batch, tiling: Tiling) -> bool:
        """If not, the next tiling is smaller. A size that the caller chose is tried anyway."""
        if (
            self.device.platform == "cpu"
            or self._settings.batch_size
            or (tiling, batch.shapes) in self._fitting
        ):
            return True
        record_bytes = sum(array[:1].nbytes for array in batch.inputs)
        chosen = within_memory(tiling, record_bytes, code.memory_analysis(), self.device)
        if chosen == tiling:
            self._fitting.add((tiling, batch.shapes))
        else:
            self._tilings[batch.shapes] = chosen
        return chosen == tiling

    def _halve(self, shapes: Shapes, tiling: Tiling, error: Exception) -> None:
        if not is_out_of_memory(error):
            raise error
        if tiling.size == 1:
            raise JaxrtError(f"one record needs more memory than is free on {describe_device(self.device)}")
        if self._tilings[shapes] == tiling:  # another thread may have been first
            size = tiling.size // 2
            self._tilings[shapes] = choose_tiling(self._compiled.program.subgraph, shapes, self.device, size)
            warn(f"the device ran out of memory; going on with batches of {self.batch_size(shapes)}")

    def _run_together(self, batch: Batch) -> Attempt:
        tiling = self._tiling(batch.shapes)
        if batch.count > (room := tiling.size * len(self._devices)):
            return _whole(batch, list(map(self._run_together, batch.split(room))))
        try:
            with numerics(self._compiled.program):
                return self._checked(batch, *self._compiled.batched(self._shared, batch, tiling))
        except jax.errors.JaxRuntimeError as error:
            self._halve(batch.shapes, tiling, error)
        return self._run_together(batch)

    def _run_alone(self, record: Batch) -> Attempt:
        arguments, notes = self._shared
        with numerics(self._compiled.program), jax.default_device(self.device):
            try:
                result = self._compiled.single(arguments, [x[0, ...] for x in record.inputs], self.state)
            except (DataError, ModelError) as error:
                return _failed(record, error)
            except JaxrtError as error:
                raise type(error)(f"record {record.start}: {error}") from error
            if self._settings.carry_state:
                self.state = result.state
            concluded = self._compiled.conclude(result, notes)
        return self._checked(record, *jax.tree.map(lambda leaf: np.asarray(leaf)[None], concluded))

    def _checked(self, batch: Batch, values: Any, checks: dict[Check, np.ndarray]) -> Attempt:
        faults: dict[int, JaxrtError] = {}
        for check, rows in sorted(checks.items()):
            for record in (batch.start + np.flatnonzero(rows)).tolist():
                faults.setdefault(record, fault_error(self._compiled.program, check, record))
        return Attempt(batch, values, faults)


def _failed(batch: Batch, error: JaxrtError) -> Attempt:
    records = range(batch.start, batch.start + batch.count)
    return Attempt(batch, None, {record: type(error)(f"record {record}: {error}") for record in records})


def _whole(batch: Batch, parts: list[Attempt]) -> Attempt:
    if len(parts) == 1:
        return parts[0]
    values = jax.tree.map(lambda *rows: np.concatenate(rows), *(part.values for part in parts))
    return Attempt(batch, values, {record: fault for part in parts for record, fault in part.faults.items()})


def outputs_of(result: Result) -> tuple[Any, ...]:
    return result.outputs


def output_runner(model: Model, settings: RunOptions) -> Runner:
    return Runner(model, Hook(), outputs_of, settings)
