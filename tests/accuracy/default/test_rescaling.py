"""Scaling channels keeps the float function, whatever the factors and the wide operators."""

import numpy as np
import pytest
from accuracy.default.cases import UNSEEN, Net, activations, in_litert, normal, slow
from optimized import window

from jaxrt.accuracy.rewrites import Plan, Scaling, optimized, rescale, rewritten_like, with_note
from jaxrt.accuracy.scaling.regions import SCALED, Regions
from jaxrt.graph.edit.draft import floats
from jaxrt.graph.edit.opening import close_drafts, open_drafts

SIDE = 3


def random_case(seed):
    net = Net(seed)
    rng, depths, shared = net.rng, {}, {}

    def pick(options):
        return options[rng.integers(len(options))]

    def conv(x, depth):
        key = depth, 1, 1, depths[x]
        if key not in shared or rng.random() < 0.5:
            shared[key] = net.constant(net.weights(*key) / 2), net.constant(net.weights(depth))
        return net.CONV_2D(x, *shared[key], act=pick(["NONE", "NONE", "RELU", "RELU6"]), **window())

    def excite(x, depth):
        depths[pooled := net.mean(x, 1, 2)] = depth
        return net.MUL(*[x, net.LOGISTIC(conv(pooled, depth))][:: pick([1, -1])])

    def step(x, depth):
        other, alike = pick(list(depths)), pick([y for y in depths if depths[y] == depth])
        other, alike = (x if y not in images else y for y in (other, alike))
        act, width, shape = pick(["NONE", "RELU"]), int(rng.integers(1, 5)), (1, SIDE, SIDE)
        padding = np.int32([[0, 0], [0, 0], [0, 0], [1, 2]])
        filter, bias = net.weights(width, 3, 3, depth) / 4, net.weights(width)
        return pick(
            [
                *[lambda: (conv(x, width), width)] * 5,
                lambda: (net.dense(x, depth, width, act=act), width),
                lambda: (net.TRANSPOSE_CONV((*shape, width), filter, x, bias, version=3, **window()), width),
                lambda: (net.depthwise(x, depth, act=act), depth),
                lambda: (net.depthwise(x, depth, 2), 2 * depth),
                lambda: (net.ADD(x, alike, act=act), depth),
                lambda: (net.SUB(alike, x), depth),
                lambda: (net.SUB(pick([net.weights(depth), 2.0, net.weights(SIDE, 1)]), x), depth),
                lambda: (net.MUL(x, pick([alike, x, net.weights(depth)]), act=act), depth),
                lambda: (excite(x, depth), depth),
                lambda: (net.HARD_SWISH(x), depth),
                lambda: (net.MUL(x, net.LOGISTIC(x)), depth),
                lambda: (getattr(net, pick(["RELU", "RELU6", "TANH", "LOGISTIC"]))(x), depth),
                lambda: (
                    pick([lambda: net.PRELU(x, net.weights(depth)), lambda: net.LEAKY_RELU(x, alpha=0.2)])(),
                    depth,
                ),
                lambda: (net.CONCATENATION(x, other, axis=pick([3, -1])), depth + depths[other]),
                lambda: (net.RESIZE_BILINEAR(net.CONCATENATION(x, alike, axis=1), (SIDE, SIDE)), depth),
                lambda: (net.PAD(x, padding), depth + 3),
                lambda: (net.pool(x, pick(["MAX_POOL_2D", "AVERAGE_POOL_2D"]), padding="SAME"), depth),
                lambda: (net.TRANSPOSE(x, (0, 2, 1, 3)), depth),
                lambda: (
                    net.RESHAPE(net.RESHAPE(x, pick([(-1, depth), (depth, -1)])), (*shape, depth)),
                    depth,
                ),
            ]
        )()

    images = [net.input((1, SIDE, SIDE, 3))]
    depths[images[0]] = 3
    for _ in range(10):
        x = pick(images[-2:])
        y, depths[y] = step(x, depths[x])
        images += [y] * (y != x)
    ends = dict.fromkeys([conv(images[-1], 2), conv(images[-2], 2), *[pick(images[1:])] * (seed % 2)])
    return net.case(list(ends), 2 * normal(UNSEEN, 1, SIDE, SIDE, 3))


def random_plan(graph, rng):
    """Factors for every region that can take some."""
    (draft,) = open_drafts(graph)
    share, regions, seen, scalings = rng.choice([0, 0.2, 0.5]), Regions(), set(), []
    wide = {member for member in (*draft.inputs, *draft.operators(), *draft.outputs) if rng.random() < share}
    wide = Plan.of(wide).wide_in(draft)
    for value in floats(draft.activations()):
        if value not in seen:
            region = regions.around(value, wide)
            seen.update(region.offsets)
            if region.is_free:
                offsets = {v.name: at for v, at in region.offsets.items()}
                scalings.append(Scaling(offsets, rng.integers(8, 256, region.depth) / 255))
    return Plan.of(wide, tuple(scalings))


def scaled(graph, plan):
    drafts = open_drafts(graph)
    rescale(drafts[0], plan)
    return close_drafts(graph, drafts)


def assert_close(found, expected, label):
    np.testing.assert_allclose(
        found, expected, rtol=0, atol=2e-4 * abs(expected).max(initial=1), err_msg=label
    )


@pytest.mark.parametrize("seeds", [range(40), slow(range(40, 120))], ids=str)
def test_outputs_and_named_tensors_keep_their_values(seeds):
    count = 0
    for seed in seeds:
        case = random_case(seed)
        graph = optimized(case.graph, "tflite") if seed % 3 == 0 else case.graph
        plan, records = random_plan(graph, np.random.default_rng(seed)), case.unseen[:2]
        result = scaled(graph, plan)
        before, after = activations(graph, records), activations(result, records)
        assert len(after) == sum(t.name in after for t in result.tensors), f"a name repeats in seed {seed}"
        assert [t.name for t in result.subgraphs[0].output_tensors] == [
            t.name for t in graph.subgraphs[0].output_tensors
        ]
        for name in before.keys() & after.keys():
            assert_close(after[name], before[name], f"{name} of seed {seed}")
        for scaling in plan.scalings:
            for name, offset in scaling.offsets.items():
                factors = scaling.factors[offset:][: before[name].shape[-1]]
                assert_close(after[name + SCALED] * factors, before[name], f"{name} of seed {seed}")
                count += 1
    assert count > 3 * len(seeds)


@pytest.mark.parametrize("seed", range(4))
def test_a_note_redoes_the_rewrites(seed):
    case = random_case(seed)
    graph = optimized(case.graph, "tflite")
    plan = random_plan(graph, np.random.default_rng(seed))
    made = scaled(graph, plan)
    redone = rewritten_like(case.graph, with_note(made, "tflite", plan), 0)
    np.testing.assert_equal(activations(redone, case.unseen[:1]), activations(made, case.unseen[:1]))
    for found, expected in zip(in_litert(redone, case.unseen), case.expected, strict=True):
        assert_close(found, expected, "output")
