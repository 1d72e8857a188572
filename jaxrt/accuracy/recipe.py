"""Make the integer graph for one plan of widths and channel scales."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ..graph import Graph, TensorType
from ..graph.edit.draft import Draft, Op, Range, Value, floats
from ..graph.edit.opening import close_drafts, open_drafts
from ..quantization.counterparts import moves_values
from ..quantization.passes import check_boundaries, quantize_graph
from ..quantization.preparation import precision_of
from ..quantization.scales import INT16
from ..quantization.schemes import WIDE, has_kernel
from ..quantization.seams import is_integer_already
from ..quantization.settings import Precision, Settings
from ..quantization.shared_filters import filters_following
from ..quantization.visible import visible_bounds
from .rewrites import Plan, rescale, with_note
from .rounding import round_layer
from .scaling.regions import SCALED
from .scaling.widening import Units
from .survey import Moments

_HEADROOM = 2  # of a 16-bit range: one bit, for records that go further than those seen
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Recipe:
    """`graph` is optimized, and has its 8-bit ranges. `settings` are what the user asked for."""

    graph: Graph
    entry: int
    settings: Settings
    keeps_ranges: bool  # the user chose the method, so its ranges stand as they are
    is_rewritten: bool

    @property
    def wide(self) -> Precision:
        return WIDE[self.settings.default.target]

    def units(self) -> tuple[Units, set[Op | Value]]:
        """What may be widened, on a fresh draft; and what is wide or float whatever we choose."""
        draft, settings = open_drafts(self.graph)[self.entry], self.settings
        fixed, wide, usual = set[Op | Value](), set[Op | Value](), settings.default.type.dtype.itemsize
        for op in draft.operators():
            if not is_integer_already(op) and precision_of(op, settings).type.dtype.itemsize > usual:
                wide.add(op)
            is_named = any(value.name in settings.layers for value in op.outputs)
            if (
                usual > 1
                or is_named
                or is_integer_already(op)
                or not has_kernel(op, self.wide, self.wide.target)
            ):
                fixed.add(op)
        sides = zip(
            (draft.inputs, draft.outputs),
            check_boundaries(self.graph, settings, self.entry),
            (settings.input_types, settings.output_types),
            strict=True,
        )
        for ends, types, given in sides:
            wide.update(end for end, type in zip(ends, types, strict=True) if type.dtype.itemsize > usual)
            fixed.update(ends if given or usual > 1 else ())
        return Units(draft, fixed | wide), wide

    def float_graph(self, plan: Plan) -> Graph:
        drafts = open_drafts(self.graph)
        rescale(drafts[self.entry], plan)
        return close_drafts(self.graph, drafts)

    def integer_graph(
        self,
        plan: Plan,
        moments: Mapping[int, Moments] | None = None,
        unrounded: dict[str, np.ndarray] | None = None,
    ) -> Graph:
        """With `moments`, by position, layers are rounded with feedback; `unrounded` gets their filters."""
        drafts = open_drafts(self.graph)
        draft = drafts[self.entry]
        wide, divisors = rescale(draft, plan)
        settings = self._settings_for(draft, wide)
        with filters_following(self.graph, drafts, self.entry):
            for position, measured in (moments or {}).items():
                op = draft.originals[position]
                if (precision := precision_of(op, settings)).weights.dtype.itemsize == 1:
                    moved = round_layer(op, precision, measured, divisors.get(op))
                    if unrounded is not None:
                        unrounded[op.sources[1].name] = moved
        if not self.keeps_ranges:
            narrow = {name: r for each in drafts for name, r in _settle_ranges(each, settings).items()}
            settings = replace(settings, narrow_ranges=narrow)
        graph = quantize_graph(close_drafts(self.graph, drafts), settings, self.entry)
        return with_note(graph, self.wide.target, plan) if self.is_rewritten or plan.scalings else graph

    def _settings_for(self, draft: Draft, wide: set[Op | Value]) -> Settings:
        settings = self.settings
        narrow = [op for op in draft.operators() if precision_of(op, settings).type.dtype.itemsize == 1]
        layers = {op.outputs[0].name: self.wide for op in narrow if op in wide and op.outputs}
        for op in draft.originals:  # a scaled tensor has a new name, and its old one may now be a MUL's
            for name in (value.name for value in op.outputs):
                if asked := settings.layers.get(name) or settings.layers.get(name.removesuffix(SCALED)):
                    layers[name] = asked

        def ends(values: list[Value], types: list[TensorType]) -> tuple[TensorType, ...]:
            pairs = zip(values, types, strict=True)
            return tuple(INT16 if v in wide and v.is_float and t.dtype.itemsize == 1 else t for v, t in pairs)

        inputs, outputs = check_boundaries(self.graph, settings, self.entry)
        return replace(
            settings,
            layers={**settings.layers, **layers},
            input_types=settings.input_types or ends(draft.inputs, inputs),
            output_types=settings.output_types or ends(list(draft.outputs), outputs),
        )


def within_sight(low: np.ndarray, high: np.ndarray, visible: Range) -> tuple[np.ndarray, np.ndarray]:
    """The part of a range that its readers can see, and a step more, since a grid shifts to hold zero."""
    inner = np.clip(low, *visible), np.clip(high, *visible)
    step = (np.maximum(inner[1], 0) - np.minimum(inner[0], 0)) / 250
    return np.maximum(low, inner[0] - step * (inner[0] != 0)), np.minimum(
        high, inner[1] + step * (inner[1] != 0)
    )


def _settle_ranges(draft: Draft, settings: Settings) -> dict[str, Range]:
    """Give each tensor the range for its width. Returns the 8-bit ranges, for conversions."""
    narrow, visible = {}, {bits: visible_bounds(draft, bits) for bits in (8, 16)}
    bytewide: set[Value] = set()
    inputs = dict(zip(draft.inputs, settings.input_types, strict=False))
    for value in (
        value for value in floats(draft.activations()) if value.range and np.isfinite(value.range).all()
    ):
        bounds = np.array(value.range)
        low, high = within_sight(bounds[0], bounds[1], visible[8][value])
        narrow[value.name] = float(low), float(high)
        writer = value.producer
        type = precision_of(writer, settings).type if writer else inputs.get(value, settings.default.type)
        # A copy of 8-bit values goes no further than they do, and its range comes back to them.
        is_copy = writer and moves_values(writer) and bytewide.issuperset(floats(writer.sources))
        if type.dtype.itemsize == 1 or is_copy:
            bytewide.add(value)
        else:
            bounds = np.clip(bounds * _HEADROOM, -_LARGEST, _LARGEST)
            low, high = within_sight(bounds[0], bounds[1], visible[16][value])
        value.set_range((float(low), float(high)))
    return narrow
