"""Tiny language models of two families, as converters spell them, and the same in NumPy."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from builder import Builder

TOKENS, VOCABULARY, HEADS, DEPTH = 12, 96, 4, 16
WIDTH, HIDDEN = HEADS * DEPTH, 96


@dataclass(frozen=True)
class Tiny:
    """ "llama": RMS norm, rotary positions, grouped heads, a gated feed-forward block, no biases.
    "gpt": layer norm, learned positions, a plain block with GELU, and biases.
    """

    family: str = "llama"
    blocks: int = 2
    is_tied: bool = True
    gives_values: bool = False  # as a prefill graph does

    @property
    def is_llama(self):
        return self.family == "llama"

    @cached_property
    def weights(self):
        random, shared = np.random.default_rng(1), (2 if self.is_llama else HEADS) * DEPTH

        def matrix(rows, columns):
            """With uneven columns, as trained ones have."""
            spread = np.exp(random.normal(0, 0.4, columns))
            return random.standard_t(6, (rows, columns)) * spread / (2 * columns) ** 0.5

        found = {"table": matrix(VOCABULARY, WIDTH) * 4, "positions": matrix(TOKENS, WIDTH)}
        found["head"] = found["table"] if self.is_tied else matrix(VOCABULARY, WIDTH) * 4
        shapes = {"q": (WIDTH, WIDTH), "k": (shared, WIDTH), "v": (shared, WIDTH), "o": (WIDTH, WIDTH)}
        shapes |= {"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
        for block in range(self.blocks):
            for name, shape in shapes.items():
                found[f"{name}{block}"] = matrix(*shape)
                found[f"{name}{block}/bias"] = random.normal(0, 0.1, shape[0])
            found[f"up{block}"][:3] *= 10  # a few loud channels
            found[f"down{block}"][:, :3] /= 5
        for name in ["last", *(f"{norm}{b}" for norm in ("first", "second") for b in range(self.blocks))]:
            found[name] = np.exp(random.normal(0, 0.4, WIDTH)) / (2 if name == "last" else 1)
            found[f"{name}/bias"] = random.normal(0, 0.1, WIDTH)
        angles = np.tile(np.arange(TOKENS)[:, None] / 100 ** np.linspace(0, 1, DEPTH // 2), 2)
        found |= {"cos": np.cos(angles), "sin": np.sin(angles)}
        found["mask"] = np.triu(np.full((TOKENS, TOKENS), np.finfo(np.float32).min), 1)
        return {name: values.astype(np.float32) for name, values in found.items()}

    def logits(self, tokens):
        w = {name: values.astype(np.float64) for name, values in self.weights.items()}

        def dense(x, name):
            return x @ w[name].T + (0 if self.is_llama else w[f"{name}/bias"])

        def norm(x, name):
            x = x if self.is_llama else x - x.mean(-1, keepdims=True)
            y = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w[name]
            return y if self.is_llama else y + w[f"{name}/bias"]

        def by_head(x, is_turned):
            x = x.reshape(len(x), TOKENS, -1, DEPTH).transpose(0, 2, 1, 3)
            if is_turned and self.is_llama:
                first, second = np.split(x, 2, -1)
                x = x * w["cos"] + np.concatenate([-second, first], -1) * w["sin"]
            return x.repeat(HEADS // x.shape[1], axis=1)

        h = w["table"][tokens] + (0 if self.is_llama else w["positions"])
        for b in range(self.blocks):
            q, k, v = (by_head(dense(norm(h, f"first{b}"), f"{n}{b}"), n != "v") for n in "qkv")
            scores = q @ k.mT / DEPTH**0.5 + w["mask"]
            shares = np.exp(scores - scores.max(-1, keepdims=True))
            mixed = shares / shares.sum(-1, keepdims=True) @ v
            h = h + dense(mixed.transpose(0, 2, 1, 3).reshape(h.shape), f"o{b}")
            x = norm(h, f"second{b}")
            up, gate = dense(x, f"up{b}"), dense(x, f"gate{b}")
            gelu = up / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (up + 0.044715 * up**3)))
            h = h + dense(up * gate / (1 + np.exp(-gate)) if self.is_llama else gelu, f"down{b}")
        return norm(h, "last") @ w["head"].T

    def model(self):
        b, w, cached = Builder(), self.weights, []

        def shape(x):
            return b.tensors[x].shape

        def op(kind, inputs, result=None, table=None, name=None, **options):
            return b.op(kind, inputs, table, out=b.tensor(result or shape(inputs[0]), name=name), **options)

        def binary(kind, x, y):
            shapes = (shape(v) if type(v) is int else np.shape(v) for v in (x, y))
            return op(kind, [x, y], np.broadcast_shapes(*shapes), f"{kind.title()}Options")

        def reshape(x, *sizes):
            return op("RESHAPE", [x, np.int32(sizes)], sizes, "ReshapeOptions", new_shape=sizes)

        def transpose(x, *order):
            return op("TRANSPOSE", [x, np.int32(order)], [shape(x)[a] for a in order], "TransposeOptions")

        def dense(x, name):
            bias = None if self.is_llama or name == "head" else w[f"{name}/bias"]
            inputs = [x, b.constant(w[name], name=f"{name}.weight"), bias]
            result = *shape(x)[:-1], len(w[name])
            return op("FULLY_CONNECTED", inputs, result, "FullyConnectedOptions", name, keep_num_dims=True)

        def mean(x):
            return op("MEAN", [x, np.int32([-1])], (1, TOKENS, 1), "ReducerOptions", keep_dims=True)

        def norm(x, name):
            x = x if self.is_llama else binary("SUB", x, mean(x))
            root = op("RSQRT", [binary("ADD", mean(binary("MUL", x, x)), np.float32(1e-5))])
            y = binary("MUL", binary("MUL", x, root), w[name])
            return y if self.is_llama else binary("ADD", y, w[f"{name}/bias"])

        def by_head(x, is_turned):
            heads = shape(x)[-1] // DEPTH
            x = transpose(reshape(x, 1, TOKENS, heads, DEPTH), 0, 2, 1, 3)
            if is_turned and self.is_llama:
                half = 1, heads, TOKENS, DEPTH // 2
                first, second = (
                    op("SLICE", [x, np.int32([0, 0, 0, start]), np.int32(half)], half, "SliceOptions")
                    for start in (0, DEPTH // 2)
                )
                halves = [op("NEG", [second]), first]
                swapped = op("CONCATENATION", halves, shape(x), "ConcatenationOptions", axis=3)
                x = binary("ADD", binary("MUL", x, w["cos"]), binary("MUL", swapped, w["sin"]))
            cached.append(x)
            if heads == HEADS:
                return x
            copies = 1, heads, HEADS // heads, TOKENS, DEPTH
            x = op("BROADCAST_TO", [reshape(x, 1, heads, 1, TOKENS, DEPTH), np.int32(copies)], copies)
            return reshape(x, 1, HEADS, TOKENS, DEPTH)

        def product(x, y):
            return op("BATCH_MATMUL", [x, y], (*shape(x)[:-1], shape(y)[-1]), "BatchMatMulOptions")

        tokens = b.input((1, TOKENS), np.int64, "input_ids")
        table = b.constant(w["table"], name="table")
        h = op("GATHER", [table, tokens], (1, TOKENS, WIDTH), "GatherOptions", "embedded")
        h = h if self.is_llama else binary("ADD", h, w["positions"])
        for n in range(self.blocks):
            x = norm(h, f"first{n}")
            q, k, v = (by_head(dense(x, f"{name}{n}"), name != "v") for name in "qkv")
            scores = binary("MUL", product(q, transpose(k, 0, 1, 3, 2)), np.float32(DEPTH**-0.5))
            shares = op("SOFTMAX", [binary("ADD", scores, w["mask"])], None, "SoftmaxOptions", beta=1.0)
            mixed = reshape(transpose(product(shares, v), 0, 2, 1, 3), 1, TOKENS, WIDTH)
            h = binary("ADD", h, dense(mixed, f"o{n}"))
            x = norm(h, f"second{n}")
            if self.is_llama:
                gate = dense(x, f"gate{n}")
                x = binary("MUL", binary("MUL", gate, op("LOGISTIC", [gate])), dense(x, f"up{n}"))
            else:
                x = op("GELU", [dense(x, f"up{n}")], None, "GeluOptions", approximate=True)
            h = binary("ADD", h, dense(x, f"down{n}"))
        return b.model(dense(norm(h, "last"), "head"), *(cached[2::3] if self.gives_values else ()))


def sentences(count, seed=0):
    """Some tokens are much commoner than others."""
    shares = 1 / np.arange(3, VOCABULARY + 3)
    return np.random.default_rng(seed).choice(VOCABULARY, (count, TOKENS), p=shares / shares.sum())


def divergence(expected, found):
    """KL, in nats for each token."""
    p, q = (x - np.logaddexp.reduce(x, -1, keepdims=True) for x in (expected, np.float64(found)))
    return (np.exp(p) * (p - q)).sum(-1).mean()
