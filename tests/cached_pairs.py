"""A tiny transformer in NumPy, and as prefill and decode graphs with each form of cache."""

from dataclasses import replace

import numpy as np
from builder import Builder

import jaxrt
from jaxrt.circle import serialize_graph
from jaxrt.graph import Graph, Signature

VOCABULARY, LENGTH, WIDTH, HEADS, DEPTH, LAYERS = 40, 12, 16, 2, 8, 2
TOKENS = np.random.default_rng(1).integers(VOCABULARY, size=(20, LENGTH)).astype(np.int32)


def weights(seed=0):
    random = np.random.default_rng(seed)

    def normal(*shape):
        return (random.normal(size=shape) / np.sqrt(shape[-1])).astype(np.float32)

    layers = [
        {name: normal(WIDTH, WIDTH) for name in "qkvo"} | {"bias": normal(WIDTH)} for _ in range(LAYERS)
    ]
    tables = 3 * normal(VOCABULARY, WIDTH), 3 * normal(1, LENGTH, WIDTH)
    return *tables, layers, normal(VOCABULARY, WIDTH)


def logits_of(tokens):
    table, positions, layers, head = weights()
    x = table[tokens] + positions[0, : len(tokens)]
    for layer in layers:
        q, k, v = ((x @ layer[name].T).reshape(-1, HEADS, DEPTH).swapaxes(0, 1) for name in "qkv")
        shares = np.exp(q @ k.swapaxes(1, 2)) * np.tri(len(tokens))
        mixed = (shares / shares.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(-1, WIDTH)
        x = x + np.tanh(mixed @ layer["o"].T + layer["bias"])
    return x @ head.T


def greedy(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits_of(tokens)[-1].argmax()))
    return tokens[len(prompt) :]


class _Net(Builder):
    def make(self, kind, inputs, shape, table=None, name=None, **options):
        return self.op(kind, inputs, table, out=self.tensor(shape, name=name), **options)

    def dense(self, x, matrix, bias=None, name=None):
        shape = (*self.tensors[x].shape[:-1], len(matrix))
        return self.make(
            "FULLY_CONNECTED", [x, matrix, bias], shape, "FullyConnectedOptions", name, keep_num_dims=True
        )

    def add(self, a, b):
        return self.make("ADD", [a, b], self.tensors[a].signature, "AddOptions")

    def reshaped(self, x, *shape):
        return self.make("RESHAPE", [x, np.array(shape, np.int32)], shape, "ReshapeOptions")

    def swapped(self, x):
        a, b, c, d = self.tensors[x].shape
        return self.make("TRANSPOSE", [x, np.int32([0, 2, 1, 3])], (a, c, b, d), "TransposeOptions")


def subgraph(count, form, *, seed=0, mask="additive", grouped=False, with_logits=True):
    """Prefill if `count` is more than 1. Returns the subgraph, whose cache is last on both sides.

    "entry" takes the past and returns the new entries, "whole" updates a cache of fixed size, "longer"
    returns the past with one entry more, and "growing" does so for a past of any length.
    """
    net, (table, positions, layers, head), is_decode = _Net(), weights(seed), count == 1
    tokens = net.input((1, count), np.int32, "tokens")
    x = net.make("GATHER", [table, tokens], (1, count, WIDTH), "GatherOptions")
    if is_decode or form == "whole":
        position = net.input((count,), np.int32, "input_pos")
        positions = net.make("GATHER", [positions, position], (1, count, WIDTH), "GatherOptions", axis=1)
    x, hidden = net.add(x, positions), None
    if form == "whole" or (is_decode and form != "growing"):
        hidden = net.input((1, 1, count, LENGTH), name="mask")
        if mask != "additive":  # ones for what is seen, or else twos, which is no convention
            seen = np.float32(1 if mask == "keeping" else 2)
            hidden = net.make("SUB", [hidden, seen], (1, 1, count, LENGTH), "SubOptions")
            hidden = net.make("MUL", [hidden, hidden], (1, 1, count, LENGTH), "MulOptions")
            hidden = net.make("EQUAL", [hidden, np.float32(0)], (1, 1, count, LENGTH), "EqualOptions")
            net.tensors[hidden] = replace(net.tensors[hidden], type=jaxrt.graph.TensorType.BOOL)
            hidden = net.make("SELECT_V2", [hidden, np.float32(0), np.float32(-1e4)], (1, 1, count, LENGTH))
    elif not is_decode:
        hidden = np.float32(-1e9) * (1 - np.tri(LENGTH, dtype=np.float32))
    held, seen = {"whole": (LENGTH, LENGTH), "growing": (-1, -1)}.get(form, (LENGTH - 1, LENGTH))
    order = [(i, name) for name in "kv" for i in range(LAYERS)]
    order = order if grouped else sorted(order)
    past = {key: net.input((1, HEADS, held, DEPTH)) for key in order if is_decode or form == "whole"}
    if form == "whole":
        first = net.op(
            "SLICE", [position, np.int32([0]), np.int32([1])], "SliceOptions", out=net.tensor((1,), np.int32)
        )
        parts = [np.int32([0, 0]), first, np.int32([0])]
        start = net.op("CONCATENATION", parts, "ConcatenationOptions", out=net.tensor((4,), np.int32))

    cache, full = [], (1, HEADS, seen if past else LENGTH, DEPTH)
    for i, layer in enumerate(layers):
        made = {
            name: net.swapped(
                net.reshaped(net.dense(x, layer[name], name=f"{name}{i}"), 1, count, HEADS, DEPTH)
            )
            for name in "qkv"
        }
        for name in "kv":
            new = made[name]
            if form == "whole":
                made[name] = net.make("DYNAMIC_UPDATE_SLICE", [past[i, name], new, start], full)
            elif past:
                made[name] = net.make(
                    "CONCATENATION", [past[i, name], new], full, "ConcatenationOptions", axis=2
                )
            cache.append(new if form == "entry" else made[name])
        shape = (1, HEADS, count, full[2])
        scores = net.make(
            "BATCH_MATMUL", [made["q"], made["k"]], shape, "BatchMatMulOptions", adjoint_rhs=True
        )
        scores = scores if hidden is None else net.add(scores, hidden)
        shares = net.make("SOFTMAX", [scores], shape, "SoftmaxOptions", beta=1.0)
        mixed = net.make("BATCH_MATMUL", [shares, made["v"]], (1, HEADS, count, DEPTH), "BatchMatMulOptions")
        mixed = net.dense(net.reshaped(net.swapped(mixed), 1, count, WIDTH), layer["o"], layer["bias"])
        x = net.add(x, net.make("TANH", [mixed], (1, count, WIDTH)))
    return net.subgraph(*([net.dense(x, head, name="logits")] if with_logits else []), *cache)


def without_embeddings(model):
    """As TICO exports a layer: it takes the rows of the tables, and no token ids."""
    tensors = model.graph.tensors
    rows = [tensors[op.outputs[0]].name for op in model.graph.operators if op.kind == "GATHER"]
    return model.cut(inputs=[*rows, *(tensor.name for tensor in model.inputs[1:])])


def loaded(*subgraphs, signatures=()):
    return jaxrt.load(serialize_graph(Graph(subgraphs, signatures)))


def two_models(form, **decode):
    return [loaded(subgraph(LENGTH, form)), loaded(subgraph(1, form, **decode))]


def one_model(form, past="past_{}", present="present_{}", with_logits=True, **decode):
    """With decode first, and names for the cache in the signatures."""
    subgraphs = subgraph(1, form, **decode), subgraph(LENGTH, form, with_logits=with_logits)
    labels = [f"{name}_{i}" for i in range(LAYERS) for name in "kv"]

    def named(tensors, pattern):
        own = [(t.name, t.index) for t in tensors if t.shape[1:2] != (HEADS,)]
        cache = [t.index for t in tensors if t.shape[1:2] == (HEADS,)]
        return (*own, *zip(map(pattern.format, labels), cache, strict=False))

    signatures = tuple(
        Signature(key, s, named(each.input_tensors, past), named(each.output_tensors, present))
        for s, (key, each) in enumerate(zip(("decode", "prefill"), subgraphs, strict=True))
    )
    return loaded(*subgraphs, signatures=signatures)
