"""What a user would write instead of `jaxrt calibrate`: litert_script.py MODEL.tflite INPUTS.h5"""

import sys

import h5py
from ai_edge_litert.interpreter import Interpreter

interpreter = Interpreter(sys.argv[1], num_threads=2, experimental_preserve_all_tensors=True)
views = [interpreter.tensor(index) for op in interpreter._get_ops_details() for index in op["outputs"]]
interpreter.allocate_tensors()
inputs, ranges = [detail["index"] for detail in interpreter.get_input_details()], []
for record in h5py.File(sys.argv[2])["value"].values():
    for position, index in enumerate(inputs):
        interpreter.set_tensor(index, record[str(position)][()])
    interpreter.invoke()
    ranges.append([(values.min(), values.max()) for values in (view() for view in views)])
