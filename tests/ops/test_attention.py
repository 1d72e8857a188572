import numpy as np
import pytest
from ops.layers import Layers, random_layers

import jaxrt

HEADS, DEPTH, SLOTS = 2, 4, 5


def rotated(x, angles):
    """Each (first half, second half) pair, as a complex number, turns by its angle."""
    first, second = np.split(x, 2, -1)
    turned = (first + 1j * second) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], -1)


@random_layers
def test_rope_turns_each_position_by_its_own_angles(net):
    positions, pairs = net.sizes(2, 2, 4)
    x, angles = net.normal(*net.sizes(2), positions, 2 * pairs), net.normal(positions, pairs)
    halves, neighbours = np.tile(angles, 2)[None, None], np.repeat(angles, 2, -1)
    net.add("ROPE", [net.feed(x), np.sin(halves), np.cos(halves)], "RoPEOptions")
    net.add("ROPE", [net.feed(x), np.sin(neighbours), np.cos(neighbours)], "RoPEOptions", mode="GPT_J")
    interleaved = (x.view(np.complex64) * np.exp(1j * angles)).view(np.float32)
    net.check([rotated(x, angles), interleaved])
    assert not net.model.params


def test_rope_refuses_tables_of_another_width():
    net = Layers()
    net.add("ROPE", [net.input(1, 1, 1, 4), net.normal(1), net.normal(1)], "RoPEOptions")
    with pytest.raises(jaxrt.ModelError, match=r"dimensions \[4, 1, 1\]"):
        net.run()


def decoder(net, mask_length):
    """Its inputs are the token, cos, sin, the mask if there is one, and the position."""
    weights = net.normal(4, HEADS * DEPTH, HEADS * DEPTH, scale=0.4)
    x, cos, sin = net.input(1, 1, HEADS * DEPTH), net.input(1, 1, DEPTH), net.input(1, 1, DEPTH)
    mask = net.input(1, 1, 1, mask_length) if mask_length else None
    caches = [net.state(1, SLOTS, HEADS, DEPTH) for _ in range(2)]
    net.add("ATTENTION", [x, *weights, cos, sin, mask, *caches, net.feed(np.int64([0]))], "AttentionOptions")
    return weights


@pytest.mark.parametrize("mask_length", [SLOTS - 1, SLOTS + 3, None])
def test_decoding_step_by_step_equals_causal_attention(mask_length):
    net, count = Layers(), 4
    weights = decoder(net, mask_length)
    tokens, angles = net.normal(count, HEADS * DEPTH), net.normal(count, DEPTH // 2)
    q, k, v = ((tokens @ w.T).reshape(count, HEADS, DEPTH).swapaxes(0, 1) for w in weights[:3])
    shares = np.tril(np.exp(rotated(q, angles) @ rotated(k, angles).mT / np.sqrt(DEPTH)))
    expected = (shares / shares.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(count, -1) @ weights[3].T

    model, state = net.model, None
    assert len(model.params) == 4
    for position in range(count):
        turn = np.tile(angles[position], (1, 1, 2))
        inputs = [tokens[position][None, None], np.cos(turn), np.sin(turn)]
        if mask_length:
            hidden = np.arange(mask_length).reshape(1, 1, 1, -1) > position
            inputs.append(np.where(hidden, np.finfo(np.float32).min, np.float32(0)))
        state, (y,) = model.step(state, *inputs, np.int64([position]))
        np.testing.assert_allclose(y, expected[position][None, None], atol=1e-5)


def test_a_position_outside_the_cache_is_an_error():
    net = Layers()
    decoder(net, SLOTS)
    model = net.model
    for position in (-1, SLOTS, 2**32):
        with pytest.raises(jaxrt.DataError, match=r"ATTENTION.*position must be from 0 to 4"):
            model(*net.values[:-1], np.int64([position]))
