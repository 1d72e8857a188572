"""Reads lines of JSON, [model, inputs.h5], and answers each with a digest of LiteRT's outputs, or null.

A program of its own, because LiteRT may crash on a malformed model.
"""

import hashlib
import json
import sys

import h5py
import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType


def digest(model, inputs):
    with h5py.File(inputs) as file:
        record = [np.asarray(file[f"value/0/{i}"][()]) for i in range(len(file["value/0"]))]
    interpreter = Interpreter(model, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    indices = [detail["index"] for detail in interpreter.get_input_details()]
    for index, values in zip(indices, record, strict=True):
        interpreter.resize_tensor_input(index, values.shape)
    interpreter.allocate_tensors()
    for index, values in zip(indices, record, strict=True):
        interpreter.set_tensor(index, values)
    interpreter.invoke()
    outputs = [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]
    return [f"{o.dtype}{o.shape} {hashlib.sha256(o.tobytes()).hexdigest()}" for o in outputs]


if __name__ == "__main__":
    for line in sys.stdin:
        try:
            answer = digest(*json.loads(line))
        except (RuntimeError, ValueError, KeyError, OSError):
            answer = None
        print(json.dumps(answer), flush=True)
