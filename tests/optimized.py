"""Build small float graphs, optimize them, and hold every promise of the optimizer against LiteRT."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from builder import Builder

from jaxrt.circle import parse_graph, serialize_graph
from jaxrt.graph import Quantization, Signature, Usage
from jaxrt.optimizer.passes import optimize_graph

NHWC, NCHW = (0, 2, 3, 1), (0, 3, 1, 2)
_TABLES = {
    "BATCH_MATMUL": "BatchMatMul",
    "CONV_2D": "Conv2D",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    **dict.fromkeys(["MAX_POOL_2D", "AVERAGE_POOL_2D"], "Pool2D"),
    **dict.fromkeys(["MEAN", "SUM", "REDUCE_MAX"], "Reducer"),
}


def ints(*values, dtype=np.int32):
    return np.array(values, dtype)


class Net(Builder):
    """`net.ADD(x, 3.0, act="RELU6")`: a float becomes a float32 constant, and a tuple an int32 one."""

    def __init__(self, seed=0):
        super().__init__()
        self.rng = np.random.default_rng(seed)

    def weights(self, *shape):
        return self.rng.normal(size=shape).astype(np.float32)

    def __getattr__(self, kind):
        def add(*inputs, act=None, out=None, **options):
            convert = {float: np.float32, tuple: lambda values: np.array(values, np.int32)}
            inputs = [convert.get(type(x), lambda x: x)(x) for x in inputs]
            options |= {"fused_activation_function": act} if act else {}
            table = _TABLES.get(kind) or kind.title().replace("_", "")
            out = (
                [self.tensor() for _ in range(out)]
                if type(out) is int
                else self.tensor((), out or np.float32)
            )
            return self.op(kind, inputs, f"{table}Options" if options else None, out=out, **options)

        return add

    def conv(self, x, depth, channels=4, size=3, stride=1, padding="SAME", **options):
        filters = self.weights(channels, size, size, depth) / np.float32(size * depth**0.5)
        return self.CONV_2D(x, filters, self.weights(channels), **window(stride, padding), **options)

    def dense(self, x, depth, channels=4, keep=True, **options):
        filters = self.weights(channels, depth) / np.float32(depth**0.5)
        return self.FULLY_CONNECTED(x, filters, self.weights(channels), keep_num_dims=keep, **options)

    def pool(self, x, kind="MAX_POOL_2D", size=3, stride=1, padding="VALID"):
        return getattr(self, kind)(x, filter_width=size, filter_height=size, **window(stride, padding))

    def mean(self, x, *axes):
        return self.MEAN(x, axes or (-1,), keep_dims=True)


def window(stride=1, padding="SAME"):
    return {"padding": padding, "stride_w": stride, "stride_h": stride}


def activations(graph, inputs):
    """{name: values} of each input and operator output, from LiteRT's reference kernels."""
    runnable, _ = (
        optimize_graph(graph, target="tflite", only=["spell_out_norm"]) if _has_norm(graph) else (graph, 0)
    )
    interpreter = Interpreter(
        model_content=serialize_graph(runnable, tflite=True),
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    for index, value in zip(runnable.subgraphs[0].inputs, inputs, strict=True):
        interpreter.resize_tensor_input(index, value.shape)
    interpreter.allocate_tensors()
    for index, value in zip(runnable.subgraphs[0].inputs, inputs, strict=True):
        interpreter.set_tensor(index, value)
    interpreter.invoke()
    computed = [t for t in runnable.tensors if t.usage in (Usage.INPUT, Usage.OUTPUT)]
    return {tensor.name: interpreter.get_tensor(tensor.index) for tensor in computed}


def _has_norm(graph):
    return any(op.kind in ("RMS_NORM", "INSTANCE_NORM") for op in graph.operators)


def records(graph):
    """One with the declared shapes, and one in which each size that can vary is larger."""
    rng = np.random.default_rng(0)

    def draw(tensor, unknown):
        shape = [unknown if n < 0 else n for n in tensor.signature]
        values = rng.normal(0, 3, shape) if tensor.type.is_float else rng.integers(0, 2, shape)
        return values.astype(tensor.dtype)

    return [[draw(tensor, unknown) for tensor in graph.subgraphs[0].input_tensors] for unknown in (1, 3)]


def finished(net, *outputs):
    """The graph as a converter and a calibrator would leave it: with shapes, ranges and a signature."""
    ends = (
        tuple((f"{role}{n}", i) for n, i in enumerate(side))
        for role, side in (("in", net.inputs), ("out", outputs))
    )
    graph = net.graph(*outputs, signatures=(Signature("serve", 0, *ends),))
    small, large = (activations(graph, record) for record in records(graph))
    changed = {}
    for tensor in (tensor for tensor in graph.tensors if tensor.name in small):
        a, b = small[tensor.name], large[tensor.name]
        signature = tuple(n if n == m else -1 for n, m in zip(a.shape, b.shape, strict=True))
        both = np.concatenate([a.ravel(), b.ravel()])
        table = Quantization(min=(float(both.min()),), max=(float(both.max()),)) if a.dtype == "f4" else None
        changed[0, tensor.index] = replace(
            tensor,
            shape=a.shape,
            shape_signature=signature if -1 in signature else None,
            quantization=tensor.quantization or table,
        )
    return parse_graph(serialize_graph(graph.with_tensors(changed)))


def optimized(graph, **options):
    """The optimized graph and the rules that fired, after checking all that the optimizer promises."""
    result, fired = optimize_graph(graph, **options)
    assert (result is graph) == (not fired)
    assert optimize_graph(result, **options)[0] is result, "a second run finds more"
    result = parse_graph(serialize_graph(result, tflite=options.get("target") == "tflite"))
    assert _interface(result) == _interface(graph)
    assert len({tensor.name for tensor in result.tensors}) == len(result.tensors)
    constants = {tensor.name: tensor for tensor in graph.tensors if tensor.usage is Usage.CONSTANT}
    for tensor in (tensor for tensor in result.tensors if tensor.name in constants):
        np.testing.assert_array_equal(tensor.data, constants[tensor.name].data)
    for number, record in enumerate(records(graph)):
        before, after = activations(graph, record), activations(result, record)
        for tensor in (tensor for tensor in result.tensors if tensor.name in after):
            _check_tensor(tensor, after[tensor.name], before, is_declared_size=number == 0)
    return result, fired


def _check_tensor(tensor, found, before, is_declared_size):
    assert tensor.accepts_shape(found.shape) and (tensor.shape == found.shape or not is_declared_size), tensor
    slack = 2e-5 * np.abs(found[np.isfinite(found)].astype(float)).max(initial=1)
    if tensor.name in before:
        assert found.shape == before[tensor.name].shape, tensor
        np.testing.assert_allclose(found, before[tensor.name], atol=10 * slack, rtol=0, err_msg=tensor.name)
    elif (old := tensor.name.removesuffix("/nhwc")) in before:
        assert sorted(found.shape) == sorted(before[old].shape), tensor
        np.testing.assert_allclose(np.sort(found, None), np.sort(before[old], None), atol=10 * slack, rtol=0)
    if found.dtype == np.float32:
        table = tensor.quantization
        assert (
            table and table.min[0] - 10 * slack <= found.min() and found.max() <= table.max[0] + 10 * slack
        ), tensor


def _interface(graph):
    subgraph = graph.subgraphs[0]
    ends = [(t.name, t.type, t.shape, t.signature) for t in subgraph.input_tensors + subgraph.output_tensors]
    return ends, [(name, graph.tensors[i].name) for s in graph.signatures for name, i in s.inputs + s.outputs]


def kinds(graph):
    """Such as "CONV_2D+RELU ADD"."""
    fused = (op.options.get("fused_activation_function", "NONE") for op in graph.operators)
    return " ".join(
        f"{op.kind}+{act}".removesuffix("+NONE") for op, act in zip(graph.operators, fused, strict=True)
    )


def counted(graph):
    return Counter(op.kind for op in graph.operators)


def cases():
    """A function that notes a case for `check_case`, and the list for pytest that it fills."""
    noted = []

    def case(rules, shape, build, expected):
        name = f"{len(noted)}-{rules.split()[0]}-{'fires' if expected else 'near-miss'}"
        noted.append(pytest.param((rules.split(), shape, build, expected), id=name))

    return case, noted


def check_case(rules, shape, build, expected):
    """These rules all fire and leave the operators in `expected`. If that is None, none fires."""
    net = Net()
    outputs = build(net, net.input(shape))
    result, fired = optimized(finished(net, *(outputs if type(outputs) is tuple else [outputs])), only=rules)
    assert set(fired) == (set(rules) if expected else set())
    assert not expected or sorted(kinds(result).split()) == sorted(expected.split())
