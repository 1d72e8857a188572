"""Run the passes of ONE's circle2circle on a graph, check the result, and say which passes did nothing."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from ..errors import JaxrtError, warn
from ..graph import Graph
from ..graph.edit.metadata import with_profile_tables
from ..optimizer.checking import Record, largest_difference, seeded_records
from ..optimizer.one.boundary import with_outputs, with_single_batch
from ..optimizer.one.passes import INT32_PADDINGS, SPLIT_ACTIVATION, apply_passes
from ..runtime.model import Model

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
    check: bool = True,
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
    result, fired = apply_passes(graph, {*flags, INT32_PADDINGS, *[SPLIT_ACTIVATION] * split_activations})
    if check and fired and _should_agree(graph, fired):
        _check(graph, result, fired)

    is_quantized = any(t.is_quantized for subgraph in graph.subgraphs for t in subgraph.tensors)
    unmatched = "found nothing to rewrite" + " (quantized operators are left as they are)" * is_quantized
    idle = defaultdict(list)
    for flag in (flag for flag in flags if flag not in done and flag not in fired):
        lacks_main_flag = flag.startswith("nchw_to_nhwc") and "convert_nchw_to_nhwc" not in flags
        idle["needs --convert_nchw_to_nhwc" if lacks_main_flag else LACKING.get(flag, unmatched)].append(flag)
    return result, idle


def _should_agree(original: Graph, fired: Collection[str]) -> bool:
    """Where a model rounds, a last bit can flip a whole step, and some flags are there to remove rounding."""
    rounds = any(op.kind in ("QUANTIZE", "FAKE_QUANT") for s in original.subgraphs for op in s.operators)
    return not rounds and "make_batchnorm_gamma_positive" not in fired


def _check(original: Graph, result: Graph, fired: Collection[str]) -> None:
    """Run both on seeded inputs. ONE also takes models that jaxrt cannot run, so those get only a warning."""

    def laid_out(arrays: Record, side: str) -> Record:
        is_nhwc = f"nchw_to_nhwc_{side}_shape" in fired
        return [np.moveaxis(array, 1, 3) if is_nhwc and array.ndim == 4 else array for array in arrays]

    try:
        before = Model(original, subgraph=0)
    except JaxrtError as error:
        warn(f"the result is not checked against the original: {error}")
        return
    if not (records := seeded_records(before, 0)):
        warn("the result is not checked against the original, which accepts none of the seeded inputs")
    after = Model(result, subgraph=0)
    for number, record in enumerate(records):
        expected = laid_out([*map(np.asarray, before(*record))], "output")
        try:
            for each in zip(before.outputs, after(*laid_out(record, "input")), expected, strict=True):
                largest_difference(*each, number)
        except JaxrtError as error:
            problem = str(error).split(". If the records")[0]  # the rest is advice for `jaxrt optimize`
            raise JaxrtError(
                f"Optimized graph is invalid: {problem}. The passes that changed it: {', '.join(fired)}. "
                "Leave out the one at fault and please report it, or give circle2circle --disable_validation."
            ) from error
