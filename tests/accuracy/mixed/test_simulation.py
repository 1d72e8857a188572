"""The simulation against the quantizer and the integer kernels."""

from operator import attrgetter

import jax
import numpy as np
import pytest
from builder import Builder
from quantization.nets import WINDOW, ints, random

import jaxrt
from jaxrt.accuracy.mixed.layers import config_for, find_choices
from jaxrt.accuracy.mixed.planning import Planner, edge_name
from jaxrt.accuracy.mixed.simulation import Simulation
from jaxrt.graph.batch import Batch
from jaxrt.ops.quantized.values import dequantize, quantize
from jaxrt.quantization.settings import Precision, Settings, boundary_types
from jaxrt.runtime import runner

pytestmark = pytest.mark.filterwarnings("ignore::jaxrt.JaxrtWarning")
OUTPUTS = attrgetter("outputs")
X = random(6, 1, 4, 4, 40)


@pytest.fixture(scope="module")
def recorded():
    """Large and small constants, a mask, fixed scales, scales that travel both ways, and a float layer."""
    net = Builder()

    def op(kind, inputs, shape, table=None, **options):
        name = f"{kind.lower()}{len(net.operators)}"
        return net.op(kind, inputs, table, out=net.tensor(shape, name=name), **options)

    x = net.input((1, 4, 4, 40), name="x")
    y = op("CONV_2D", [x, random(16, 3, 3, 40) / 20, random(16)], (1, 4, 4, 16), "Conv2DOptions", **WINDOW)
    y = op("PRELU", [y, random(16)], (1, 4, 4, 16))
    y = op("RESHAPE", [y, ints(16, 16)], (16, 16))
    scores = op("BATCH_MATMUL", [y, y], (16, 16), "BatchMatMulOptions", adjoint_rhs=True)
    scores = op("MUL", [scores, np.float32(0.05)], (16, 16), "MulOptions")
    mask = np.triu(np.full((16, 16), np.finfo(np.float32).min), 1)
    weights = op(
        "SOFTMAX", [op("ADD", [scores, mask], (16, 16), "AddOptions")], (16, 16), "SoftmaxOptions", beta=1.0
    )
    mixed = op("BATCH_MATMUL", [weights, y], (16, 16), "BatchMatMulOptions")
    both = op("CONCATENATION", [mixed, op("TANH", [y], (16, 16))], (16, 32), "ConcatenationOptions", axis=1)
    rounded = op("FAKE_QUANT", [both], (16, 32), "FakeQuantOptions", min=-6.0, max=6.0, num_bits=16)
    out = op("BATCH_MATMUL", [rounded, random(32, 160)], (16, 160), "BatchMatMulOptions")
    model = net.model(out, weights)
    return jaxrt.embed(model, jaxrt.calibrate(model, X[:, 0]))


def prepared(recorded, granularity="channel", ends="uint8"):
    types = boundary_types(ends, "input")
    settings = Settings(Precision.named("uint8", granularity), input_types=types, output_types=types)
    planner = Planner(recorded.graph, settings, 0)
    choices = find_choices(recorded.graph, planner)

    def real(some):
        config = config_for([choice.name for choice in some], settings.default)
        return jaxrt.quantize(
            recorded, effort="none", config=config, granularity=granularity, input_type=ends, output_type=ends
        )

    return planner, choices, real


def layers(choices):
    return [layer for choice in choices for layer in choice.layers]


def candidates(choices, count):
    rng = np.random.default_rng(0)
    return [[], choices, *([c for c in choices if rng.random() < 0.6] for _ in range(count))]


@pytest.mark.parametrize(("granularity", "ends"), [("channel", "uint8"), ("layer", "float32")])
def test_each_operand_has_the_grid_that_the_quantizer_gives_it(recorded, granularity, ends):
    planner, choices, real = prepared(recorded, granularity, ends)
    assert len(choices) == len(recorded.graph.operators) - 1  # FAKE_QUANT stays float
    for some in candidates(choices, 8):
        plan, graph = planner.plan(layers(some)), real(some).graph
        writers = {graph.tensors[op.outputs[0]].name: op for op in graph.operators}
        for choice in choices:
            op, (layer,) = writers[choice.name], choice.layers
            names = [layer, *(edge_name(layer, position) for position in range(len(op.inputs)))]
            for name, tensor in zip(names, (graph.tensors[i] for i in op.outputs + op.inputs), strict=True):
                assert (name in plan) == tensor.is_quantized
                if name in plan:
                    assert (plan[name].type, plan[name].quantization) == (tensor.type, tensor.quantization)


@pytest.mark.slow
def test_one_compile_serves_every_candidate_and_gives_the_integer_models_values(recorded):
    planner, choices, real = prepared(recorded, "layer", "int16")
    simulation = Simulation(planner, layers(choices), None)
    compiles, counts, simulated = [], [], []

    def listen(event, *_, **__):
        compiles.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        for some in candidates(choices, 10):
            extras = simulation.extras(layers(some))
            running = runner.Runner(simulation.model, simulation.hook, OUTPUTS, runner.RunOptions(), extras)
            pieces = running.stream([Batch(0, len(X), (X,))])
            simulated.append(np.concatenate([outputs[0] for _, outputs in pieces]))
            counts.append(len(compiles))
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert counts == [2] * 12  # the graph, and the rounding of its weights
    assert len({values.tobytes() for values in simulated}) > 9

    exact = jax.vmap(recorded)(X)[0]
    for some, values in zip(candidates(choices, 1), simulated, strict=False):
        model = real(some)
        found = dequantize(np.asarray(jax.vmap(model)(quantize(X, model.inputs[0]))[0]), model.outputs[0])
        assert abs(values - found).mean() < 0.25 * abs(exact - found).mean()
