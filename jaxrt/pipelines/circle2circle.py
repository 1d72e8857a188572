"""Run the passes of ONE's circle2circle on a graph, and say which of them did nothing."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from ..graph import Graph
from ..graph.edit.metadata import with_profile_tables
from ..optimizer.one.boundary import with_outputs, with_single_batch
from ..optimizer.one.passes import INT32_PADDINGS, SPLIT_ACTIVATION, apply_passes

LACKING = {
    "fuse_bcq": "jaxrt does not build BCQ operators, and leaves the weights float",
    "fuse_preactivation_batchnorm": "jaxrt has no such rewrite, and leaves the MUL and ADD",
    "sparsify_tensor": "jaxrt does not write sparse tensors, and leaves this one dense",
}


def circle2circle(
    graph: Graph,
    flags: Collection[str],
    *,
    outputs: Sequence[str] = (),
    split_activations: bool = True,
    profile: bool = False,
) -> tuple[Graph, dict[str, list[str]]]:
    """The rewritten graph, and the flags that did nothing, by the reason."""
    done = set()
    if profile:
        graph = with_profile_tables(graph)
    if "dynamic_batch_to_single_batch" in flags and (single := with_single_batch(graph)) is not graph:
        graph = single
        done.add("dynamic_batch_to_single_batch")
    if outputs:
        graph = with_outputs(graph, outputs)
    graph, fired = apply_passes(graph, {*flags, INT32_PADDINGS, *[SPLIT_ACTIVATION] * split_activations})

    is_quantized = any(t.is_quantized for subgraph in graph.subgraphs for t in subgraph.tensors)
    unmatched = "found nothing to rewrite" + " (quantized operators are left as they are)" * is_quantized
    idle = defaultdict(list)
    for flag in (flag for flag in flags if flag not in done and flag not in fired):
        lacks_main_flag = flag.startswith("nchw_to_nhwc") and "convert_nchw_to_nhwc" not in flags
        idle["needs --convert_nchw_to_nhwc" if lacks_main_flag else LACKING.get(flag, unmatched)].append(flag)
    return graph, idle
