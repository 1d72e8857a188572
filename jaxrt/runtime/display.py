"""Show a model as HTML tables in a notebook."""

from collections import Counter

from ..errors import JaxrtError
from ..graph import Graph, Operator, Subgraph, Tensor, Usage
from ..io.markup import WHOLE, Cell, Name, block, counted, interval, paragraph, table
from .program import unsupported_operators

_SUBGRAPHS_SHOWN = 6
_SOURCES_SHOWN = 4


def model_html(graph: Graph, entry: int) -> str:
    """Shows no weight's value, so the stored graph serves for a model whose weights are being traced."""
    main, reachable = graph.subgraphs[entry], graph.reachable(entry)
    operators = [op for s in reachable for op in graph.subgraphs[s].operators]
    constants = [t for s in reachable for t in graph.subgraphs[s].tensors if t.usage is Usage.CONSTANT]
    size = (
        f"{counted(len(operators), 'operator')}, {counted(sum(t.size for t in constants), 'constant value')}"
    )
    if len(graph.subgraphs) > 1:
        size += f"; runs subgraph {entry} of {len(graph.subgraphs)}"
    ends = [
        [f"{side} {position}", *_tensor_cells(tensor)]
        for side, tensors in (("input", main.input_tensors), ("output", main.output_tensors))
        for position, tensor in enumerate(tensors)
    ]
    described: list[Cell] = [Name(graph.description), ": "] if graph.description else []
    parts = [
        paragraph("Model", *described, size),
        _obstacle(graph),
        table(["", "tensor", "type", "scale", "zero point", "range"], ends, "end", words=3),
    ]
    if len(operators) > WHOLE:
        kinds = Counter(op.label for op in operators).most_common()
        parts.append(paragraph("Operators", ", ".join(f"{label} {count}" for label, count in kinds)))
    for s in reachable[:_SUBGRAPHS_SHOWN]:
        subgraph = graph.subgraphs[s]
        if len(reachable) > 1:
            parts.append(paragraph(f"Subgraph {s}", Name(subgraph.name) if subgraph.name else ""))
        parts.append(_operator_table(subgraph))
    if hidden := len(reachable[_SUBGRAPHS_SHOWN:]):
        parts.append(paragraph(counted(hidden, "more subgraph"), "in model.graph.subgraphs"))
    return block(*parts)


def operator_title(op: Operator) -> str:
    """The kind, with the activation that is fused into it or the subgraphs that it runs."""
    if op.callees:
        return f"{op.label} ({', '.join(f'{role} {s}' for role, s in callee_roles(op))})"
    activation = op.options.get("fused_activation_function", "NONE")
    return op.label if activation == "NONE" else f"{op.label} + {activation}"


def callee_roles(op: Operator) -> list[tuple[str, int]]:
    """Such as ("cond", 1) and ("body", 2)."""
    suffix = "_subgraph_index"
    return [(name.removesuffix(suffix), s) for name, s in op.options.items() if name.endswith(suffix)]


def _obstacle(graph: Graph) -> str:
    try:
        unsupported = unsupported_operators(graph)
    except JaxrtError as error:
        return paragraph("Cannot run:", str(error))
    return paragraph("Unsupported:", ", ".join(unsupported)) if unsupported else ""


def _operator_table(subgraph: Subgraph) -> str:
    rows: list[list[Cell]] = []
    for position, op in enumerate(subgraph.operators):
        operands = [subgraph.tensors[i] for i in dict.fromkeys(op.inputs) if i >= 0]
        sources = [
            f"input {subgraph.inputs.index(t.index)}" if t.usage is Usage.INPUT else str(t.defined_by)
            for t in operands
            if t.usage in (Usage.INPUT, Usage.OUTPUT)
        ]
        if len(sources) > _SOURCES_SHOWN:
            sources[_SOURCES_SHOWN:] = ["\N{HORIZONTAL ELLIPSIS}"]
        constants = sum(t.size for t in operands if t.usage is Usage.CONSTANT)
        results = [_tensor_cells(subgraph.tensors[i]) for i in op.outputs if i >= 0] or [[None] * 5]
        reads, size = ", ".join(sources) or None, f"{constants:,}" if constants else None
        rows.append([str(position), operator_title(op), reads, *results[0], size])
        rows += [["", "", "", *result, None] for result in results[1:]]
    headings = ["op", "operator", "reads", "writes", "type", "scale", "zero point", "range", "constants"]
    return table(headings, rows, "row", words=5)


def _tensor_cells(tensor: Tensor) -> list[Cell]:
    """Name, type, scale, zero point and recorded range."""
    scale = zero_point = recorded = None
    if found := tensor.quantization:
        if tensor.is_quantized and len(found.scale) > 1:
            scale = interval(min(found.scale), max(found.scale))
        elif tensor.is_quantized and found.scale:
            scale, zero_point = f"{found.scale[0]:.4g}", str(found.zero_point[0] if found.zero_point else 0)
        if found.min and found.max:
            recorded = interval(min(found.min), max(found.max))
    return [Name(tensor.name), f"{tensor.type}{list(tensor.signature)}", scale, zero_point, recorded]
