"""Convert a PyTorch module or a .pt2 file to Circle with TICO. Only this module imports torch."""

import copy
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import numpy as np

from ..errors import DataError, JaxrtError, ModelError, UnsupportedError
from ..graph import Graph, Signature
from ..io.files import PathLike
from .reader import parse_graph

_TRAINING_OPERATORS = re.compile("dropout|bernoulli|batch_norm_legit_functional")
_MOST_NODES = 1500  # for TICO's own optimizer, whose time grows with their square: 30 blocks take 20 minutes
_EVAL_ADVICE = "Those belong to training: export the module after `module.eval()`."


@dataclass(frozen=True)
class Conversion:
    """A converted graph, with example inputs and PyTorch's outputs for them, if there are any."""

    graph: Graph
    inputs: Sequence[np.ndarray] = ()
    outputs: Sequence[np.ndarray] = ()


def convert_module(module: Any, example_inputs: Any) -> Conversion:
    _need_torch()
    import torch

    if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise ModelError(f"expected a torch.nn.Module written in Python, not {type(module).__name__}")
    example = _as_example(example_inputs)
    with _failing_as(ModelError, "cannot copy the module"):
        module = _copied(module).cpu().float().eval()
    with _failing_as(UnsupportedError, "torch.export cannot trace the module on the example inputs"):
        args, kwargs = _fresh(example)
        with torch.no_grad():
            program = torch.export.export(module, args, kwargs, strict=False)
    return _with_outputs(_graph_of(program), module, example)


def convert_pt2(path: PathLike) -> Conversion:
    """torch.export.load can run any code that the file holds, so give this only what `is_pt2` accepts."""
    _need_torch()
    import torch

    with _failing_as(ModelError, f"torch {torch.__version__} cannot load it"), open(path, "rb") as file:
        program = torch.export.load(file)
        module = program.module()
    graph, example = _graph_of(program), program.example_inputs
    return _with_outputs(graph, module, example) if example else Conversion(graph)


def _need_torch() -> None:
    if missing := [name for name in ("torch", "tico") if find_spec(name) is None]:
        raise UnsupportedError(
            f"converting from PyTorch needs {' and '.join(missing)}: pip install 'jaxrt[torch]'"
        )


@contextmanager
def _failing_as(error_type: type[JaxrtError], problem: str) -> Iterator[None]:
    """These libraries raise anything, with pages of text. The whole of it stays as the error's cause."""
    try:
        yield
    except (JaxrtError, MemoryError):
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:300]
        raise error_type(f"{problem} ({type(error).__name__}: {reason})") from error


def _copied(module: Any) -> Any:
    """`eval` may do more than set a flag, and `forward` may change buffers, so neither gets the user's."""
    import torch

    # deepcopy refuses a tensor that was computed from parameters, such as weight_norm keeps.
    held = (value for part in module.modules() for value in vars(part).values())
    computed = {id(t): t.detach().clone() for t in held if isinstance(t, torch.Tensor) and not t.is_leaf}
    return copy.deepcopy(module, computed)


def _as_example(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Positional and keyword arguments, with each array as a tensor on the CPU, and floats as float32."""
    import torch
    from torch.utils._pytree import tree_map

    def tensor(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            if not hasattr(value, "__array__"):
                return value
            value = torch.from_numpy(np.array(value, order="C"))
        return value.detach().to("cpu", torch.float32 if value.is_floating_point() else value.dtype)

    if isinstance(inputs, Mapping):
        given: Any = (), dict(inputs)
    else:
        given = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}
    with _failing_as(DataError, "cannot make tensors of the example inputs"):
        example = tree_map(tensor, given)
    if not _arrays(example):
        raise DataError("the example inputs hold no tensor or array; give one, or a tuple or dict of them")
    return example


def _fresh(example: Any) -> Any:
    """A module may write to its inputs, and torch.export takes a tensor that is given twice for one input."""
    import torch
    from torch.utils._pytree import tree_map_only

    return tree_map_only(torch.Tensor, torch.clone, example)


def _arrays(tree: Any) -> list[np.ndarray]:
    import torch
    from torch.utils._pytree import tree_leaves

    return [leaf.numpy(force=True).copy() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _graph_of(program: Any) -> Graph:
    """TICO calls an input "tico::mask". A signature lets it go by the argument's own name too."""
    graph = parse_graph(_to_circle(program))
    main = graph.subgraphs[0]
    inputs = tuple((tensor.name.removeprefix("tico::"), tensor.index) for tensor in main.input_tensors)
    outputs = tuple((f"output_{position}", index) for position, index in enumerate(main.outputs))
    return replace(graph, signatures=(Signature("serving_default", 0, inputs, outputs),))


def _to_circle(program: Any) -> bytes:
    import tico

    unsupported: dict[str, None] = {}

    def note(record: logging.LogRecord) -> bool:
        """TICO's error names no operator; its log does."""
        found = re.findall(r"\(op\) (\S+)", str(record.msg)) if record.levelno >= logging.ERROR else []
        unsupported.update(dict.fromkeys(found))
        return not found

    # A number or a flag among the inputs is traced as a constant, so as an input it would be ignored.
    config = tico.CompileConfigV1(
        remove_constant_input=True, circle_optimize=len(program.graph.nodes) <= _MOST_NODES
    )
    logger = logging.getLogger("tico.utils.convert")
    logger.addFilter(note)
    try:
        with _failing_as(UnsupportedError, "TICO cannot convert the model"):
            return bytes(tico.convert_from_exported_program(program, config).circle_binary)
    except UnsupportedError as error:
        if not unsupported:
            raise
        names = ", ".join(unsupported)
        advice = _EVAL_ADVICE if _TRAINING_OPERATORS.search(names) else "Write that part with others."
        raise UnsupportedError(f"TICO cannot convert these operators: {names}. {advice}") from error.__cause__
    finally:
        logger.removeFilter(note)


def _with_outputs(graph: Graph, module: Callable[..., Any], example: Any) -> Conversion:
    import torch

    def outputs() -> list[np.ndarray]:
        args, kwargs = _fresh(example)
        with _failing_as(DataError, "PyTorch cannot run the example inputs"), torch.no_grad():
            return _arrays(module(*args, **kwargs))

    first, second = outputs(), outputs()
    if not all(np.allclose(a, b, equal_nan=True) for a, b in zip(first, second, strict=True)):
        raise UnsupportedError(
            "the module gives other outputs when it is called again, and its Circle model would not. "
            "Pass any state, such as a cache, in and out as tensors."
        )
    return Conversion(graph, _arrays(example), first)
