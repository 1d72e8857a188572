"""List the rules by family, and apply them to a graph in stages."""

from collections import Counter
from collections.abc import Collection

from ..circle.dialects import TARGETS
from ..errors import JaxrtError, quoted
from ..graph import Graph
from ..graph.edit.draft import Draft
from ..graph.edit.driver import Rule, apply_rules
from ..graph.edit.opening import close_drafts
from .building import name_new_tensors
from .rules import (
    activations,
    arithmetic,
    broadcasts,
    constants,
    layout,
    norms,
    padding,
    products,
    redundancy,
    reshapes,
    siblings,
    transposes,
    weights,
)
from .shapes import doubtful_shapes_hidden

FAMILIES: dict[str, tuple[Rule, ...]] = {
    "constants": (
        constants.decode_weights,
        constants.fold_constants,
        constants.fold_shape,
        constants.fold_known_sizes,
        constants.fold_reshape_shape,
        constants.narrow_index_constants,
    ),
    "redundancy": (
        redundancy.remove_neutral_arithmetic,
        redundancy.remove_idle_reshape,
        redundancy.remove_idle_transpose,
        redundancy.remove_idle_copy,
        redundancy.remove_single_part,
        redundancy.remove_idle_cast,
        redundancy.remove_constant_select,
        redundancy.remove_gather_guard,
        redundancy.merge_duplicates,
    ),
    "transposes": (
        transposes.merge_transposes,
        transposes.merge_transposes_across_reshape,
        transposes.merge_reshapes_across_transpose,
    ),
    "reshapes": (
        reshapes.merge_reshapes,
        reshapes.squeeze_to_reshape,
        reshapes.pack_to_reshape,
        reshapes.whole_copy_to_reshape,
        reshapes.whole_gather_to_reshape,
        reshapes.fold_reshape_into_reduction,
        reshapes.transpose_to_reshape,
        reshapes.move_reshape_past_elementwise,
        reshapes.fold_reshapes_into_batch_matmul,
    ),
    "broadcasts": (
        broadcasts.neutral_mask_to_broadcast,
        broadcasts.remove_broadcast,
        broadcasts.move_broadcast_past_elementwise,
    ),
    "activations": (
        activations.fuse_hard_swish,
        activations.fuse_gelu,
        activations.fuse_roots,
        activations.fuse_clamps,
        activations.fuse_prelu,
        activations.fuse_activation,
    ),
    "arithmetic": (
        arithmetic.div_to_mul,
        arithmetic.sub_to_add,
        arithmetic.pow_to_mul,
        arithmetic.sum_to_mean,
        arithmetic.merge_means,
        arithmetic.merge_constant_arithmetic,
        arithmetic.sqrt_div_to_rsqrt_mul,
    ),
    "norms": (
        norms.square_by_mul,
        norms.centre_before_scaling,
        norms.fuse_instance_norm,
        norms.fuse_rms_norm,
        norms.respell_norm,
        norms.spell_out_norm,
    ),
    "layout": (layout.change_layout,),
    "products": (
        products.batch_matmul_to_fully_connected,
        products.fold_reshape_before_fully_connected,
        products.fold_reshape_after_fully_connected,
        products.fold_transpose_into_fully_connected,
    ),
    "siblings": (siblings.merge_proportional_layers, siblings.split_fully_connected),
    "weights": (
        weights.fold_mul_into_layer,
        weights.fold_add_into_layer,
        weights.move_into_concatenated_layers,
        weights.fold_scalar_into_earlier_weights,
        weights.fold_mul_into_next_layers,
        weights.fold_add_into_next_layers,
        weights.fold_mul_into_rms_norm,
    ),
    "padding": (padding.fold_pad_into_window, padding.pad_with_zeros_before_max_pool),
}
RULES = {rule.name: rule for family in FAMILIES.values() for rule in family}

OPTIONAL = frozenset({"decode_weights", "remove_gather_guard", "sqrt_div_to_rsqrt_mul"})
"""Rules that run only when named: they grow the file, narrow what it accepts, or gain nothing alone."""

_ONLY_FOR = {
    "fuse_instance_norm": "circle",
    "fuse_rms_norm": "circle",
    "spell_out_norm": "tflite",
}

# The rules that join in at each later stage. Those before have then run out, so that a pattern is found
# before a part of it is folded away, and a constant goes to the best of the places that could take it.
_LATER_STAGES = (
    {"change_layout", "batch_matmul_to_fully_connected", "split_fully_connected"},
    {"transpose_to_reshape", "move_reshape_past_elementwise", "fold_scalar_into_earlier_weights"},
    {"fold_mul_into_layer", "fold_add_into_layer", "fuse_activation", "move_into_concatenated_layers"},
    {"fold_mul_into_next_layers", "fold_add_into_next_layers", "merge_reshapes_across_transpose"},
    {"fold_mul_into_rms_norm"},
)


def optimize_graph(
    graph: Graph,
    *,
    target: str = "circle",
    only: Collection[str] | None = None,
    also: Collection[str] = (),
    skip: Collection[str] = (),
    nhwc_inputs: bool = False,
    nhwc_outputs: bool = False,
) -> tuple[Graph, Counter[str]]:
    """The rewritten graph, and how often each rule fired. If none did, it is `graph` itself.

    `target` says which operators exist. `only`, `also` and `skip` name rules or families: in place of the
    default ones, besides them, and to leave out. Operators that nothing reads are always removed.
    """
    rules = _chosen_rules(target, only, also, skip)
    drafts = [Draft(subgraph, index) for index, subgraph in enumerate(graph.subgraphs)]
    fired = Counter(remove_dead_code=sum(not op.is_live for draft in drafts for op in draft.originals))
    fired["inputs_to_nhwc"] = layout.inputs_to_nhwc(drafts[0]) if nhwc_inputs else 0
    fired["outputs_to_nhwc"] = layout.outputs_to_nhwc(drafts[0]) if nhwc_outputs else 0
    with doubtful_shapes_hidden(drafts):
        for stage in range(len(_LATER_STAGES) + 1):
            waiting = set[str]().union(*_LATER_STAGES[stage:])
            for draft in drafts:
                fired += apply_rules(draft, [rule for rule in rules if rule.name not in waiting])
    if not fired:
        return graph, fired
    name_new_tensors(graph, drafts)
    return close_drafts(graph, drafts), fired


def _chosen_rules(
    target: str, only: Collection[str] | None, also: Collection[str], skip: Collection[str]
) -> list[Rule]:
    if target not in TARGETS:
        raise JaxrtError(f"the target is {quoted(target)}, expected {' or '.join(TARGETS)}")
    names = (_rule_names(FAMILIES if only is None else only) | _rule_names(also)) - _rule_names(skip)
    return [rule for name, rule in RULES.items() if name in names and _ONLY_FOR.get(name, target) == target]


def _rule_names(names: Collection[str]) -> set[str]:
    """A family stands for those of its rules that are not optional."""
    found = set()
    for name in [names] if isinstance(names, str) else names:
        if name not in FAMILIES and name not in RULES:
            raise JaxrtError(
                f"there is no rule {quoted(name)}; docs/optimize.md lists them, "
                f"and their families are {', '.join(FAMILIES)}"
            )
        found |= {rule.name for rule in FAMILIES[name]} - OPTIONAL if name in FAMILIES else {name}
    return found
