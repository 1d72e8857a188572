import jax
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ops.layers import ACTIVATIONS, Layers, random_layers

import jaxrt
from jaxrt.circle import serialize_graph
from jaxrt.graph import Quantization

TWO = (np.float32,) * 2


def check_steps(net):
    """From fresh state, and then carrying it, against one LiteRT interpreter invoked again and again."""
    net.check(loops=True)
    interpreter = Interpreter(
        model_content=serialize_graph(net.graph(), tflite=True),
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
    )
    interpreter.allocate_tensors()
    model, state = net.model, None
    for _ in range(3):
        inputs = [net.normal(*value.shape) for value in net.values]
        for index, value in zip(net.builder.inputs, inputs, strict=True):
            interpreter.set_tensor(index, value)
        interpreter.invoke()
        state, outputs = model.step(state, *inputs)
        for index, found in zip(net.outputs, outputs, strict=True):
            np.testing.assert_allclose(found, interpreter.get_tensor(index), rtol=1e-4, atol=2e-5)


def sequence(net, batch, steps, depth, time_major):
    return net.input(*((steps, batch) if time_major else (batch, steps)), depth)


def activation(net):
    """Not NONE, with which LiteRT's LSTM reads a stale buffer in place of the cell state."""
    return {"fused_activation_function": net.pick("TANH", "TANH", *ACTIVATIONS[1:])}


def rnn_inputs(net, batch, depth, units):
    return [
        net.normal(units, depth),
        net.normal(units, units, scale=0.4),
        net.normal(units),
        net.state(batch, units),
    ]


@random_layers
def test_rnn_and_svdf(net):
    batch, steps, depth, units = net.sizes(4, 2, 4)
    net.add(
        "RNN",
        [net.input(batch, depth), *rnn_inputs(net, batch, depth, units)],
        "RNNOptions",
        **activation(net),
    )
    for time_major in (False, True):
        inputs = [sequence(net, batch, steps, depth, time_major), *rnn_inputs(net, batch, depth, units)]
        net.add(
            "UNIDIRECTIONAL_SEQUENCE_RNN",
            inputs,
            "SequenceRNNOptions",
            time_major=time_major,
            **activation(net),
        )
    for rank, bias in ((1, None), (net.size(2, 3), net.normal(units))):
        filters, memory = rank * units, net.size(2, 4)
        weights = [net.normal(filters, depth), net.normal(filters, memory), bias]
        inputs = [net.input(batch, depth), *weights, net.state(batch, filters * memory)]
        net.add("SVDF", inputs, "SVDFOptions", rank=rank, **activation(net))
    check_steps(net)


def bidirectional_options(net, merge):
    options = {"time_major": net.flip(), "merge_outputs": merge}
    return options | activation(net) | {"types": TWO[: 2 - merge]}


@random_layers
def test_bidirectional_rnn(net):
    for aux_use, merge in (("weighted", net.flip()), (net.pick(None, "backward input"), net.flip())):
        (batch, steps, depth), widths = net.sizes(3, 2, 4), net.sizes(2)
        options = bidirectional_options(net, merge)
        options["time_major"] |= aux_use == "backward input"  # LiteRT's batch-major loop overlooks that input
        x, aux = (sequence(net, batch, steps, depth, options["time_major"]) for _ in range(2))
        layers = [tensor for units in widths for tensor in rnn_inputs(net, batch, depth, units)]
        aux_weights = [net.normal(units, depth) if aux_use == "weighted" else None for units in widths]
        inputs = [x, *layers, aux if aux_use else None, *aux_weights]
        net.add("BIDIRECTIONAL_SEQUENCE_RNN", inputs, "BidirectionalSequenceRNNOptions", **options)
    check_steps(net)


class Lstm:
    """The inputs of one LSTM layer with the named features."""

    def __init__(self, net, batch, depth, *features, cells=3):
        self.net, self.cells, self.coupled = net, cells, "coupled" in features
        width = cells - 1 if "projection" in features else self.cells
        peepholes = self.per_gate(present="peephole" in features)
        self.weights = [
            *self.per_gate(depth),
            *(self.per_gate() if "diagonal" in features else self.per_gate(width)),
            *peepholes[:2],
            peepholes[3],
            *self.per_gate(),
            net.normal(width, self.cells) if "projection" in features else None,
            net.pick(None, net.normal(width)) if "projection" in features else None,
        ]
        self.state = [net.state(batch, width), net.state(batch, self.cells)]
        self.inputs = self.weights + self.state + self.per_gate(present="norm" in features)

    def per_gate(self, *shape, present=True):
        tensors = [self.net.normal(self.cells, *shape, scale=0.6) if present else None for _ in range(4)]
        return [None, *tensors[1:]] if self.coupled else tensors


def some_features(net):
    return [feature for feature in ("coupled", "peephole", "projection") if net.flip()]


def clips(net):
    return {"cell_clip": net.pick(0.0, 0.5), "proj_clip": net.pick(0.0, 0.25)}


@random_layers
def test_unidirectional_lstm(net):
    everything = ["peephole", "projection", "norm"]
    for features in (everything, [*everything, "coupled"], ["diagonal", *["peephole"] * net.flip()]):
        batch, steps, depth = net.sizes(3, 2, 4)
        options = {"time_major": net.flip(), "diagonal_recurrent_tensors": "diagonal" in features}
        options |= clips(net) | activation(net)
        x = sequence(net, batch, steps, depth, options["time_major"])
        inputs = [x, *Lstm(net, batch, depth, *features).inputs][
            : 24 if "norm" in features else net.pick(20, 24)
        ]
        net.add("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, "UnidirectionalSequenceLSTMOptions", **options)
    check_steps(net)


@random_layers
def test_single_step_lstm(net):
    batch, depth, cells = net.sizes(3, 2, 4)
    layer = Lstm(net, batch, depth, *some_features(net), net.pick("norm", None))
    net.add("LSTM", [net.input(batch, depth), *layer.inputs], "LSTMOptions", **clips(net), **activation(net))
    weights = [net.normal(4 * cells, depth + cells), net.normal(4 * cells)]
    inputs = [net.input(batch, depth), net.state(batch, cells), *weights, net.state(batch, cells)]
    net.add(
        "LSTM", inputs, "LSTMOptions", types=TWO * 2, kernel_type="BASIC", fused_activation_function="TANH"
    )
    check_steps(net)


def test_stored_weights_are_no_part_of_an_lstms_state():
    net = Layers()
    inputs = Lstm(net, 1, 2).inputs
    inputs[:4] = [net.builder.constant(np.ones((3, 2), np.int8), quantization=Quantization((0.5,), (0,)))] * 4
    net.add("LSTM", [net.input(1, 2), *inputs], "LSTMOptions", fused_activation_function="TANH")
    state, _ = jax.eval_shape(net.model.step, None, *net.values)
    assert [value.shape for value in state.values()] == [(1, 3), (1, 3)]


@pytest.mark.slow
@random_layers
def test_bidirectional_lstm(net):
    for aux_use, merge in (("weighted", net.flip()), (net.pick(None, "backward input"), net.flip())):
        batch, steps, depth = net.sizes(3, 2, 4)
        options = bidirectional_options(net, merge) | clips(net)
        if merge and not options["time_major"]:
            batch = 1  # LiteRT would look for each later row's state past the end of the tensor
        x, aux = (sequence(net, batch, steps, depth, options["time_major"]) for _ in range(2))
        features = some_features(net)
        forward, backward = (Lstm(net, batch, depth, *features) for _ in range(2))
        inputs = [
            x,
            *forward.weights,
            *backward.weights,
            *forward.state,
            *backward.state,
            aux if aux_use else None,
        ]
        for layer in (forward, backward):
            inputs += layer.per_gate(depth, present=aux_use == "weighted")
        net.add("BIDIRECTIONAL_SEQUENCE_LSTM", inputs, "BidirectionalSequenceLSTMOptions", **options)
    check_steps(net)


def test_lstm_without_an_activation():
    """RELU changes nothing where every weight and input is positive."""
    net, reference = Layers(), Layers()
    for layers, name in ((net, "NONE"), (reference, "RELU")):
        x, layer = layers.feed(abs(layers.normal(1, 3, 2))), Lstm(layers, 1, 2)
        inputs = [x, *(None if w is None else abs(w) for w in layer.weights), *layer.state]
        table = "UnidirectionalSequenceLSTMOptions"
        layers.add("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, table, fused_activation_function=name)
    np.testing.assert_allclose(net.run()[0], reference.litert()[0], rtol=1e-5)


def test_lstm_weights_are_params_and_its_state_serves_any_batch():
    net = Layers()
    inputs = [net.builder.input((-1, 3, 2)), *Lstm(net, 1, 2).inputs]
    net.add("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, "UnidirectionalSequenceLSTMOptions")
    model, x = net.model, net.normal(2, 3, 2)
    assert len(model.params) == 12
    np.testing.assert_allclose(model(x)[0][1:], model(x[1:])[0], atol=1e-6)


def test_an_lstm_gate_without_weights_is_named():
    net = Layers()
    inputs = [net.input(1, 3, 2), *Lstm(net, 1, 2).inputs]
    inputs[2] = None
    net.add("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, "UnidirectionalSequenceLSTMOptions")
    with pytest.raises(jaxrt.ModelError, match="one of its gates lacks"):
        net.run()


def gru_states(x, weights, bias, recurrent, recurrent_bias, hidden):
    for step in x:
        u = np.split(step @ weights.T + bias, 3, -1)
        v = np.split(hidden @ recurrent.T + recurrent_bias, 3, -1)
        z, r = (1 / (1 + np.exp(-u[i] - v[i])) for i in (0, 1))
        hidden = z * hidden + (1 - z) * np.tanh(u[2] + r * v[2])
        yield hidden


@random_layers
def test_gru(net):
    steps, depth, units = net.size(2, 4), net.size(1, 2), net.size(3, 4)
    x, first = net.normal(steps, 2, depth), net.normal(2, units)
    weights, recurrent, biases = (
        net.normal(3 * units, depth),
        net.normal(3 * units, units),
        net.normal(2, 3 * units),
    )
    layer = [weights, biases[0], recurrent, biases[1]]
    states = np.stack(list(gru_states(x, *layer, first)))
    *_, unbiased = gru_states(x, weights, 0, recurrent, 0, first)

    net.add("GRU", [net.feed(x[:, :1]), *layer, first[:1]], "GRUOptions")  # as ONE writes it
    net.add("GRU", [net.feed(x[:, :1]), *layer[2:], *layer[:2], first[:1]], "GRUOptions")
    net.add("GRU", [net.feed(x), weights, None, recurrent, None, first], "GRUOptions", time_major=True)
    net.add("GRU", [net.feed(x.swapaxes(0, 1)), *layer, first], "GRUOptions", return_sequences=True)
    net.check([states[-1:, :1], states[-1:, :1], unbiased[None], states.swapaxes(0, 1)], loops=True)
