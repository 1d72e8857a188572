"""Small models with branches and loops."""

import numpy as np
from builder import Builder

from jaxrt.graph import TensorType

LOOP = {"cond_subgraph_index": 1, "body_subgraph_index": 2}


def unary(kind, *constants, name=None, shape=(2,), table=None):
    b = Builder()
    return b.subgraph(b.op(kind, [b.input(shape), *constants], table, out=b.tensor(shape, name=name)))


def branching(*subgraphs):
    b = Builder()
    inputs = [b.input((1,), bool), b.input((2,))]
    y = b.op(
        "IF", inputs, "IfOptions", out=b.tensor((2,), name="y"), then_subgraph_index=1, else_subgraph_index=2
    )
    return b.model(y, others=subgraphs)


def looping(grow=False):
    """Doubles x, or its length, while its sum is below 20."""
    shape = (1, -1) if grow else (2,)
    condition, body, b = Builder(), Builder(), Builder()
    axis = np.arange(len(shape), dtype=np.int32)
    total = condition.op(
        "SUM", [condition.input(shape), axis], "ReducerOptions", out=condition.tensor(name="sum")
    )
    below = condition.op("LESS", [total, np.float32(20)], out=condition.tensor((), bool))
    x, out = body.input(shape), body.tensor(shape, name="doubled")
    if grow:
        body.op("CONCATENATION", [x, x], "ConcatenationOptions", out=out, axis=1)
    else:
        body.op("ADD", [x, x], "AddOptions", out=out)
    y = b.op("WHILE", [b.input(shape)], "WhileOptions", out=b.tensor(shape, name="y"), **LOOP)
    return b.model(y, others=[condition.subgraph(below), body.subgraph(out)])


def accumulating():
    def handle(b):
        return b.op(
            "VAR_HANDLE", [], "VarHandleOptions", out=b.tensor((), TensorType.RESOURCE), shared_name="v"
        )

    start, b = Builder(), Builder()
    start.op("ASSIGN_VARIABLE", [handle(start), np.float32([100, 100])], out=[])
    b.op("CALL_ONCE", [], "CallOnceOptions", out=[], init_subgraph_index=1)
    variable = handle(b)
    before = b.op("READ_VARIABLE", [variable], out=b.tensor((2,)))
    total = b.op("ADD", [before, b.input((2,))], "AddOptions", out=b.tensor((2,), name="total"))
    b.op("ASSIGN_VARIABLE", [variable, total], out=[])
    return b.model(total, others=[start.subgraph()])
