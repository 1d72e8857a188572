"""Find runs of repeated blocks of steps, such as a transformer's layers, from the program's structure."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from ..graph import Tensor, TensorType, Usage
from ..ops.core.registry import KERNELS
from .frame import Hook
from .program import Program, Slot, Step

# XLA compiles equal kernels once anyway, and a loop runs a few percent slower, so it must spare many steps.
_LEAST_SAVING = 256
_MAX_PERIODS = 64  # tried at each step, for a block that holds several steps like its first


@dataclass(frozen=True)
class Run:
    """From step `start` on, `count` blocks of `period` steps that differ only in what they read from outside.

    Besides that, a block reads only its own results and those of the block before it.
    """

    start: int
    period: int
    count: int

    @property
    def end(self) -> int:
        return self.start + self.period * self.count

    @property
    def saving(self) -> int:
        return self.period * (self.count - 1)


def form_of(step: Step) -> Hashable:
    """All that an operator's function depends on, or None if that may be more than is listed here."""
    if (node := step.node) is None or step.function is None or step.mutates or step.dynamic:
        return None
    op, tensors = node.operator, (*node.inputs, *node.outputs)
    decoded = {
        tensor.index
        for tensor, slot in zip(node.inputs, step.inputs, strict=False)
        if tensor and slot and slot[1] < 0
    }
    if KERNELS[op.label].is_users or any(t and _has_scales(t, t.index in decoded) for t in tensors):
        return None
    types = (t and (t.type, t.shape, t.signature, t.usage is Usage.CONSTANT) for t in tensors)
    return op.label, repr(op.options), op.custom_options, step.folds, len(node.inputs), *types


def _has_scales(tensor: Tensor, is_decoded: bool) -> bool:
    """Whether a function may hold them. Old files' uint8 weights have rules that depend on their table."""
    if not (tensor.is_quantized and tensor.quantization):
        return False
    return not is_decoded or (tensor.type is TensorType.UINT8 and len(tensor.quantization.scale) == 1)


def find_runs(program: Program, hook: Hook, steps: Sequence[Step]) -> Iterator[Run]:
    """In order and without overlap, each the longest that begins at its first step."""
    if len(steps) <= _LEAST_SAVING:
        return
    numbers: dict[Hashable, int] = {}
    tokens = [numbers.setdefault(_token(program, hook, step), len(numbers)) for step in steps]
    later = defaultdict(list)
    for position, token in enumerate(tokens):
        later[token].append(position)
    writers = {slot: (p, n) for p, step in enumerate(steps) for n, slot in enumerate(step.outputs)}
    sources = [[writers.get(slot, (-1, 0)) if slot else (-1, 0) for slot in step.inputs] for step in steps]

    start = 0
    while start < len(steps):
        best = Run(start, 1, 1)
        for period in [position - start for position in later[tokens[start]] if position > start][
            :_MAX_PERIODS
        ]:
            if len(steps) - start - period < max(period, best.saving + 1):
                break
            run = Run(start, period, _count_blocks(tokens, sources, start, period))
            best = max(best, run, key=lambda run: run.saving)
        if best.saving >= _LEAST_SAVING:
            yield best
        start = best.end if best.saving >= _LEAST_SAVING else start + 1


def _token(program: Program, hook: Hook, step: Step) -> Hashable:
    """Equal for steps that may stand at the same place of their blocks."""
    if step.form is None or not program.state_names.keys().isdisjoint(step.inputs):
        return step
    on_host = [slot for p, slot in enumerate(step.inputs) if step.folds or p in step.host + step.known]
    values = tuple(inline_value(program, slot) for slot in on_host)
    return step.form, values, tuple(hook.treatment(slot) if slot[1] >= 0 else () for slot in step.outputs)


def inline_value(program: Program, slot: Slot | None) -> Hashable:
    """None for what is not known while tracing."""
    value = program.inline.get(slot) if slot else None
    return None if value is None else (value.dtype, value.shape, value.tobytes())


def _count_blocks(tokens: list[int], sources: list[list[tuple[int, int]]], start: int, period: int) -> int:
    """`sources` has, for each input of each step, the step that writes it and which output that is."""

    def wiring(block: int, earliest: int) -> list[tuple[int, int] | None]:
        first = start + block * period
        read = (source for step in sources[first : first + period] for source in step)
        return [(position - first, n) if position >= earliest else None for position, n in read]

    def is_alike(block: int) -> bool:
        return tokens[start + block * period : start + (block + 1) * period] == tokens[start : start + period]

    if not is_alike(1) or wiring(0, start) != wiring(1, start + period):
        return 1
    count, second = 2, wiring(1, start)
    while is_alike(count) and wiring(count, start) == second:
        count += 1
    return count
