"""Stream batches of records through a model, keeping the device busy."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ..errors import JaxrtError, ModelError
from ..ops.registry import NeedsValues
from .batch import Batch, Shapes
from .batching import Batched, Tiling, choose_tiling
from .devices import Device, find_device
from .evaluation import evaluate
from .evaluator import Evaluator, numerics
from .frame import Arguments, Check, Hook, Result, fault_error
from .hoisting import hoist, slots_read
from .model import Model, cache_of, executable_of, host_params
from .passes import optimize
from .program import Program

Finish = Callable[[Result], Any]
"""Picks, on the device, what leaves it for one record."""

_IN_FLIGHT = 2


@dataclass(frozen=True)
class Settings:
    device: str | None = None
    batch_size: int | None = None
    carry_state: bool = False
    plain: bool = False  # leave out every rewrite that is there for speed

    def __post_init__(self) -> None:
        size = self.batch_size
        if size is not None and not (isinstance(size, int | np.integer) and size >= 1):
            raise JaxrtError(f"the batch size must be a whole number of at least 1, not {size!r}")


class _Compiled:
    """What does not depend on the values of the weights."""

    def __init__(self, program: Program, hook: Hook, finish: Finish, device: Device) -> None:
        setup, self.program = hoist(program)
        self.setup = Evaluator(setup, hook)
        self.single = Evaluator(self.program, hook)
        self.traceable = True

        def conclude(result: Result, setup_notes: Any) -> tuple[Any, dict[Check, Any]]:
            return finish(result._replace(notes=setup_notes | result.notes)), result.faults

        def per_record(shared: tuple[Arguments, Any], inputs: tuple[Any, ...]) -> Any:
            return conclude(evaluate(self.program, hook, shared[0], inputs, {}), shared[1])

        self.conclude = jax.jit(conclude)
        self.batched = Batched(per_record, device)


class Runner:
    """Compiled code is kept with the model, so `hook` and `finish` should compare equal when they are."""

    def __init__(
        self, model: Model, hook: Hook, finish: Finish, settings: Settings, extras: Any = None
    ) -> None:
        self.device = find_device(settings.device)
        self._settings = settings
        self._state: dict[str, Any] = {}
        executable = executable_of(model)
        key = hook, finish, self.device, settings.plain
        if key not in executable.cache:
            program = (
                executable.program if settings.plain else optimize(executable.program, self.device.platform)
            )
            executable.cache[key] = _Compiled(program, hook, finish, self.device)
        self._compiled: _Compiled = executable.cache[key]
        self._compile_seconds_before = self._compiled.batched.compile_seconds
        with numerics(self._compiled.program), jax.default_device(self.device):
            if extras is not None:
                self._shared = self._prepare(model, jax.device_put(extras, self.device))
            else:
                if key not in cache_of(model):
                    cache_of(model)[key] = self._prepare(model, None)
                self._shared = cache_of(model)[key]

    @property
    def compile_seconds(self) -> float:
        return self._compiled.batched.compile_seconds - self._compile_seconds_before

    def batch_size(self, shapes: Shapes) -> int:
        return self._tiling(shapes).size

    def stream(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, Any]]:
        """Each batch in order, perhaps in pieces, with `finish`'s arrays stacked over its records."""
        started: deque[tuple[Batch, Any]] = deque()
        for batch in batches:
            for piece in self._start(batch):
                started.append(piece)
                if len(started) > _IN_FLIGHT:
                    yield self._collect(*started.popleft())
        while started:
            yield self._collect(*started.popleft())

    def _tiling(self, shapes: Shapes) -> Tiling:
        return choose_tiling(self._compiled.program, shapes, self.device, self._settings.batch_size)

    def _prepare(self, model: Model, extras: Any) -> tuple[Arguments, Any]:
        setup, program = self._compiled.setup, self._compiled.program
        constants = executable_of(model).constants(host_params(model))
        notes = {}
        if (body := setup.program.bodies[program.entry]).steps:
            read = slots_read(setup.program)
            result = setup(Arguments({s: v for s, v in constants.items() if s in read}, extras), (), {})
            for check in (check for check, failed in result.faults.items() if failed):
                raise ModelError(str(fault_error(program, check)))
            constants |= dict(zip(body.outputs, result.outputs, strict=True))
            notes = result.notes
        read = slots_read(program)
        arguments = Arguments({slot: value for slot, value in constants.items() if slot in read}, extras)
        return jax.device_put((arguments, notes), self.device)

    def _start(self, batch: Batch) -> Iterator[tuple[Batch, Any]]:
        compiled = self._compiled
        if compiled.traceable and not self._settings.carry_state:
            try:
                with numerics(compiled.program):
                    pending = compiled.batched(self._shared, batch, self._tiling(batch.shapes))
            except NeedsValues:
                compiled.traceable = False
            else:
                yield batch, pending
                return
        for row in range(batch.count):
            record = Batch(batch.start + row, 1, tuple(array[row : row + 1] for array in batch.inputs))
            yield record, self._run_alone(record)

    def _run_alone(self, record: Batch) -> Any:
        arguments, notes = self._shared
        with numerics(self._compiled.program), jax.default_device(self.device):
            try:
                result = self._compiled.single(arguments, [x[0, ...] for x in record.inputs], self._state)
            except JaxrtError as error:
                raise type(error)(f"record {record.start}: {error}") from error
            if self._settings.carry_state:
                self._state = result.state
            return jax.tree.map(lambda leaf: np.asarray(leaf)[None], self._compiled.conclude(result, notes))

    def _collect(self, batch: Batch, pending: Any) -> tuple[Batch, Any]:
        values, faults = jax.tree.map(lambda leaf: np.asarray(leaf)[: batch.count], pending)
        failures = [(int(rows.argmax()), check) for check, rows in faults.items() if rows.any()]
        if failures:
            row, check = min(failures)
            raise fault_error(self._compiled.program, check, batch.start + row)
        return batch, values


def _outputs(result: Result) -> tuple[Any, ...]:
    return result.outputs


def output_runner(model: Model, settings: Settings) -> Runner:
    return Runner(model, Hook(), _outputs, settings)
