"""Predict a layer's rounding noise, and choose the factors for its channels that lower it most.

The factors for the inputs are those of AWQ (Lin et al., 2024), and for 8-bit activations also those of
SmoothQuant (Xiao et al., 2023).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...quantization.weight_formats import WeightFormat
from .statistics import Channels, Outputs

_BY_POWER, _BY_PEAK = (0.125, 0.25, 0.375), (0.5, 0.75)  # exponents
_FACTOR_STEPS = 32767  # a MUL's int16 constant holds each factor exactly
_WORTHWHILE = 0.9  # of the noise; a factor may cost an operator
_INAUDIBLE = 1e-5


@dataclass(frozen=True)
class LayerNoise:
    """A FULLY_CONNECTED with its statistics. `activation_bits` is None where those are float."""

    weights: np.ndarray
    format: WeightFormat
    activation_bits: int | None
    inputs: Channels
    outputs: Outputs

    def of_inputs(self, factors: np.ndarray) -> float:
        """The relative error from the weights and the input, once the input is multiplied by `factors`."""
        weights = self.weights / factors
        slices = self.format.slices(weights)
        steps = self.format.grid(slices.min(axis=1), slices.max(axis=1)).scale.astype(np.float64)
        power = (
            (self.inputs.power * factors**2).reshape(-1, self.format.group_size or len(factors)).sum(axis=1)
        )
        error = np.square(steps).reshape(-1, len(power)).mean(axis=0) @ power * len(weights)
        error += self._step(self.inputs, factors) ** 2 * float(np.vdot(weights, weights))
        return float(error * self.outputs.gain / 12)

    def of_outputs(self, factors: np.ndarray) -> float:
        """That from the output, which is stored divided by `factors`."""
        return float(
            self._step(self.outputs, 1 / factors) ** 2 * (factors @ factors) * self.outputs.gain / 12
        )

    def _step(self, channels: Channels | Outputs, factors: np.ndarray) -> float:
        low, high = (
            float((channels.low * factors).min(initial=0)),
            float((channels.high * factors).max(initial=0)),
        )
        return {8: (high - low) / 255, 16: 2 * max(-low, high) / 32767, None: 0.0}[self.activation_bits]


def input_factors(layers: Sequence[LayerNoise]) -> np.ndarray:
    """For the input that these layers share. Ones, unless others gain enough."""
    inputs = layers[0].inputs
    sizes = _relative(np.sqrt(inputs.power), 0.1) / _relative(
        np.sqrt(sum(np.einsum("oi,oi->i", each.weights, each.weights) for each in layers)), 0.1
    )
    trials = [sizes**-exponent for exponent in _BY_POWER]
    if layers[0].activation_bits:
        trials += [
            _relative(np.maximum(-inputs.low, inputs.high), 0.25) ** -exponent for exponent in _BY_PEAK
        ]
    trials = [np.ones_like(sizes), *map(_exact, trials)]
    return _best(trials, [sum(each.of_inputs(trial) for each in layers) for trial in trials])


def output_factors(layer: LayerNoise) -> np.ndarray:
    peaks = _relative(np.maximum(-layer.outputs.low, layer.outputs.high), 0.5)
    trials = [np.ones_like(peaks), *(_exact(peaks**exponent) for exponent in _BY_PEAK)]
    return _best(trials, [layer.of_outputs(trial) / (1 if n else 2) for n, trial in enumerate(trials)])


def _relative(sizes: np.ndarray, floor: float) -> np.ndarray:
    """To the median. A channel may have stayed small by chance."""
    return np.maximum(sizes / (np.median(sizes) or sizes.max() or 1), floor).astype(np.float32)


def _exact(factors: np.ndarray) -> np.ndarray:
    step = factors.max() / np.float32(_FACTOR_STEPS)
    return np.maximum(np.rint(factors / step), 1) * step


def _best(trials: Sequence[np.ndarray], noises: Sequence[float]) -> np.ndarray:
    best = int(np.argmin(noises))
    return trials[best if noises[0] > _INAUDIBLE and noises[best] < _WORTHWHILE * noises[0] else 0]
