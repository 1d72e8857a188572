"""Finding one tensor, and selecting operators, by the text that users type."""

import numpy as np
import pytest
from builder import Builder

from jaxrt import DataError
from jaxrt.graph.names import find_tensor, unique_names
from jaxrt.graph.selection import layers_of, select

FUSED = "model/activation_1/Relu;model/batch_normalization_1/FusedBatchNormV3;model/conv2d_1/BiasAdd"
LAYERS = [
    ("MUL", "blocks[0]/conv1"),
    ("RELU", "blocks[0]/conv10"),
    ("TANH", "blocks0/a*b"),
    ("RELU", "blocks0/a+b"),
    ("ABS", "x=1,y=2"),
    ("NEG", "2"),
    ("ABS", "TANH"),
    ("NEG", FUSED),
    ("NEG", "twice"),
    ("NEG", "twice"),
]


def network():
    """Tensor 0 is the input and 1 a weight. Operator i writes tensor i + 2."""
    b = Builder()
    operands = [b.input((2,), name="x"), b.constant(np.float32([2, 3]), name="blocks[0]/conv1/stem.weight")]
    for kind, name in LAYERS:
        operands = [
            b.op(kind, operands, "MulOptions" if kind == "MUL" else None, out=b.tensor((2,), name=name))
        ]
    return b.model(*operands).graph


GRAPH = network()


def found(wanted):
    return find_tensor(GRAPH, 0, unique_names(GRAPH), wanted).index


def selected(selector):
    return [layer.position for layer in select(layers_of(GRAPH), 0, selector)]


@pytest.mark.parametrize(
    ("wanted", "index"),
    [
        ("x", 0),  # although it is a part of other names too
        ("blocks[0]/conv1", 2),
        ("conv10", 3),
        ("conv2d_1", 9),
        ("stem", 1),
        ("twice#11", 11),
        ("2", 7),
        (2, 2),
        (np.int64(3), 3),
        ("10", 10),
        ("op 1", 3),
        ("op:0", 2),
    ],
)
def test_one_tensor(wanted, index):
    assert found(wanted) == index


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ("conv1", r"match 'conv1'.*\n.*/conv1' \(op 0, index 2\)\n.*/conv10' \(op 1, index 3\)$"),
        ("twice", r"'twice#10' \(op 8.*\n.*'twice#11' \(op 9"),
        ("batch_normalisation", f"did you mean '{FUSED}'"),
        ("", "no tensor ''"),
        (12, "index 12; the indexes run from 0 to 11"),
        (-1, "index -1"),
        ("op 10", "the operators run from 0 to 9"),
        (True, "not bool"),
    ],
)
def test_no_one_tensor(wanted, message):
    with pytest.raises(DataError, match=message):
        found(wanted)


def test_an_exact_name_selects_just_its_layers_whatever_it_holds():
    assert [selected(name) for _, name in LAYERS] == [[i] for i in range(8)] + [[8, 9]] * 2


@pytest.mark.parametrize(
    ("selector", "positions"),
    [
        ("conv10", [1]),
        ("*conv1", [0]),
        ("blocks[0]/*", [0, 1]),
        ("blocks[0-9]/*", [2, 3]),
        ("blocks0/a?b", [2, 3]),
        ("*stem.*", [0]),
        ("RELU", [1, 3]),
        ("MUL, ABS", [0, 4, 6]),
        ("op 2", [2]),
        (2, [2]),
        (" 1 - 3 ", [1, 2, 3]),
        ("1\u20133", [1, 2, 3]),
        ("0,8-", [0, 8, 9]),
        (range(1, 6, 2), [1, 3, 5]),
    ],
)
def test_selectors(selector, positions):
    assert selected(selector) == positions


@pytest.mark.parametrize(
    ("selector", "message"),
    [
        ("conv1", r"or '\*conv1\*' for them all:\n.*\(op 0\)\n.*\(op 1\)"),
        ("*batchnorm*", f"no layer matches .* did you mean '{FUSED}'"),
        ("abs", "did you mean 'ABS'"),
        ("RELU,SOFTMAX", "kind 'SOFTMAX'. The model has ABS, MUL, NEG, RELU, TANH"),
        ("5-10", "no operator 10; the positions run from 0 to 9"),
        ("10-", "no operator 10"),
        ("3-1", "write 1-3"),
        ("1:3", "positions such as 10-20"),
        (-1, "no operator -1"),
        (range(0), "selects no layer"),
        ("", "no layer matches ''"),
        (1.5, "by a float"),
    ],
)
def test_bad_selectors(selector, message):
    with pytest.raises(DataError, match=message):
        selected(selector)
