"""Measure by gradients how much noise in each channel of each tensor reaches the model's outputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..analysis.metrics import ordinary
from ..backends.devices import find_devices
from ..backends.xla import training_options
from ..errors import JaxrtError
from ..graph.batch import Batch
from ..graph.edit.draft import Value
from ..graph.names import Place
from ..ops.core.registry import NeedsValues
from ..runtime.evaluation import evaluate
from ..runtime.evaluator import numerics
from ..runtime.frame import Arguments, Hook
from ..runtime.model import Model, executable_of
from .tuning.context import Network


@jax.custom_vjp
def _probed(x: Any, probe: Any) -> Any:
    """`x`. The "gradient" of `probe` is that of `x`, squared and summed by channel, or whole."""
    return x


def _squares(seen: tuple[Any, Any], slope: Any) -> tuple[Any, Any]:
    x, probe = seen
    counted = jnp.where((x != 0) & ordinary(slope), slope, 0)  # zero is on every grid
    return slope, jnp.square(counted).sum(range(x.ndim - (probe.size != 1))).reshape(-1)


_probed.defvjp(lambda x, probe: (x, (x, probe)), _squares)


@dataclass(frozen=True)
class _Probing(Hook):
    def visit(self, place: Place, value: Any, extras: Any) -> tuple[Any, None]:
        is_probed = place in extras and not isinstance(value, np.ndarray)
        return _probed(value, extras[place]) if is_probed else value, None


@dataclass(frozen=True)
class Importance:
    """What makes an output's error relative."""

    power: float  # a record's sum of squares, on average
    top: float | None = None  # if given, only values count that are within about this much of zero

    def weights(self, y: Any) -> Any:
        if self.top is None:
            return self.power**-0.5 if self.power else 0.0
        nearness = jnp.exp(-jnp.abs(y) / self.top)
        return nearness / (self.top * jnp.sqrt(jnp.square(nearness).sum() + 1))


def noise_gains(
    model: Model,
    widths: dict[Value, int],
    outputs: Sequence[Importance],
    batch: Batch,
    device: str | None,
    random: np.random.Generator,
) -> dict[Value, np.ndarray]:
    """By channel, the outputs' ratio of noise to signal when each value has independent noise of power 1.

    One backward pass from random signs estimates that for all tensors at once (Hutchinson, 1989). `widths`
    has each tensor's number of channels, or 1 for their sum. A model that has no gradient gives zeros.
    """
    executable, on = executable_of(model), find_devices(device)[0]
    network = Network.of(executable, on.platform)
    places = {value: (executable.entry, value.tensor.index) for value in widths}

    def projection(probes: Any, constants: Any, record: Any, key: Any) -> Any:
        results = evaluate(network.program, _Probing(), Arguments(constants, probes), record, {}).outputs
        total = jnp.float32(0)
        for position, y in zip(network.outputs, results, strict=True):
            y = jnp.where(ordinary(y), y, 0)
            weights = outputs[position].weights(jax.lax.stop_gradient(y))
            signs = jax.random.rademacher(jax.random.fold_in(key, position), y.shape, np.float32)
            total += (signs * weights * y).sum() / len(results) ** 0.5
        return total

    squares = jax.jit(jax.grad(projection), compiler_options=training_options(on.platform))
    with numerics(network.program), jax.default_device(on):
        constants = jax.device_put(executable.constants(executable.stored_params()))
        probes = jax.device_put({places[value]: np.zeros(n, np.float32) for value, n in widths.items()})
        keys = jax.random.split(jax.random.key(random.integers(2**31)), batch.count)
        try:
            found = [
                squares(probes, constants, [x[row] for x in batch.inputs], keys[row])
                for row in range(batch.count)
            ]
        except (NeedsValues, JaxrtError):
            found = [probes]
    return {
        value: np.array([each[place] for each in found], np.float64).mean(0)
        for value, place in places.items()
    }
