"""ONNX Runtime's min/max calibrator on the ONNX twin of TICO's ResNet-18. This runs in a worker."""

from pathlib import Path
from typing import Any

import numpy as np
import zoo
from peers import TOLERANCE
from workloads import Work, model_of

from jaxrt.graph import Graph, Operator, Usage


def onnx_twin(graph: Graph) -> Any:
    """The same weights, all in NCHW. The transposes and pads vanish, which leaves fewer tensors to record."""
    from onnx import TensorProto, helper, numpy_helper

    tensors, nodes, weights = graph.tensors, [], {}
    names = {tensor.index: f"t{tensor.index}" for tensor in tensors}
    margins: dict[int, int] = {}

    def window(op: Operator, size: int) -> dict[str, Any]:
        margin = size // 2 if op.options["padding"] == "SAME" else margins.get(op.inputs[0], 0)
        return {"kernel_shape": [size] * 2, "strides": [op.options["stride_h"]] * 2, "pads": [margin] * 4}

    for op in graph.operators:
        (output,), inputs, attributes = op.outputs, op.inputs, {}
        values = {i: tensors[i].data for i in inputs if tensors[i].usage is Usage.CONSTANT}
        match op.kind:
            case "TRANSPOSE" | "PAD" | "PADV2":
                names[output] = names[inputs[0]]
                margins[output] = 0 if op.kind == "TRANSPOSE" else int(values[inputs[1]][1, 0])
                continue
            case "CONV_2D":
                values[inputs[1]] = values[inputs[1]].transpose(0, 3, 1, 2)
                kind, attributes = "Conv", window(op, tensors[inputs[1]].shape[1])
            case "MAX_POOL_2D":
                kind, attributes = "MaxPool", window(op, op.options["filter_height"])
            case "FULLY_CONNECTED":
                kind, attributes = "Gemm", {"transB": 1}
            case "MUL" | "ADD":
                kind = op.kind.title()
            case _:
                kind, inputs = {"MEAN": "GlobalAveragePool", "RESHAPE": "Flatten"}[op.kind], inputs[:1]
        weights |= {names[i]: values[i] for i in inputs if i in values}
        has_relu = op.options.get("fused_activation_function") == "RELU"
        result = f"{names[output]}_before_relu" if has_relu else names[output]
        nodes.append(helper.make_node(kind, [names[i] for i in inputs], [result], **attributes))
        if has_relu:
            nodes.append(helper.make_node("Relu", [result], [names[output]]))

    ends = [
        [helper.make_tensor_value_info(names[t.index], TensorProto.FLOAT, t.shape) for t in side]
        for side in (graph.subgraphs[0].input_tensors, graph.subgraphs[0].output_tensors)
    ]
    constants = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    twin = helper.make_graph(nodes, "resnet18", *ends, constants)
    return helper.make_model(twin, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def onnx_calibration(folder: Path, count: int, scratch: Path) -> Work:
    import onnx
    import onnxruntime
    from onnxruntime.quantization import create_calibrator

    model, augmented = model_of(folder), str(scratch / "augmented.onnx")
    twin = onnx_twin(model.graph)
    onnx.save(twin, scratch / "twin.onnx")
    calibrator = create_calibrator(scratch / "twin.onnx", augmented_model_path=augmented)
    # Left alone, it starts a thread on every core of the machine, whatever the process is pinned to.
    options = calibrator.infer_session.get_session_options()
    options.intra_op_num_threads = 1
    calibrator.infer_session = onnxruntime.InferenceSession(augmented, options, ["CPUExecutionProvider"])

    feeds = [{twin.graph.input[0].name: x} for (x,) in zoo.records(folder, count)]
    (theirs,) = calibrator.infer_session.run([twin.graph.output[0].name], feeds[0])
    (ours,) = model(*feeds[0].values())
    np.testing.assert_allclose(theirs, ours, rtol=0, atol=TOLERANCE * np.abs(ours).max())

    class Reader:
        def __init__(self) -> None:
            self._feeds = iter(feeds)

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self._feeds, None)

    def calibrate() -> Any:
        calibrator.collect_data(Reader())
        return calibrator.compute_data()

    return calibrate
