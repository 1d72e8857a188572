"""Say which rules each of ONE's flags runs, and apply them to a graph."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace

from ...graph import Graph
from ...graph.edit.draft import Op
from ...graph.edit.driver import Rule, apply_rules
from ...graph.edit.opening import close_drafts, open_drafts
from ..building import name_new_tensors
from ..matching import is_constant
from ..rules import (
    activations,
    arithmetic,
    constants,
    layout,
    norms,
    padding,
    redundancy,
    reshapes,
    transposes,
    weights,
)
from ..shapes import doubtful_shapes_hidden, rank
from . import custom, fusions, lowering, lstm, rounding

INT32_PADDINGS, SPLIT_ACTIVATION = "int32_paddings", "sep_transposeconv_actfunc"
"""The passes that ONE runs unasked."""


# One of the optimizer's rules often does the work of several flags. These cut it down to one flag's share.
def _on(rule: Rule, *kinds: str) -> Rule:
    return replace(rule, kinds=frozenset(kinds))


def _if(rule: Rule, holds: Callable[[Op], bool]) -> Rule:
    return replace(rule, rewrite=lambda op, draft: holds(op) and rule.rewrite(op, draft))


def _follows(op: Op, *path: str) -> bool:
    """Whether operators of these kinds lead to `op`, the nearest first."""
    writers = [value.producer for value in op.sources if value.producer]
    return not path or any(writer.kind == path[0] and _follows(writer, *path[1:]) for writer in writers)


def _after(rule: Rule, *path: str) -> Rule:
    return _if(rule, lambda op: _follows(op, *path))


def _fold(kind: str) -> list[Rule]:
    return [_on(constants.fold_constants, kind)]


_CANCEL_TRANSPOSES = [transposes.merge_transposes, redundancy.remove_idle_transpose]
_RESOLVING = {
    "resolve_customop_add": [custom.resolve_add],
    "resolve_customop_batchmatmul": [custom.resolve_batch_matmul],
    "resolve_customop_matmul": [custom.resolve_matmul],
    "resolve_customop_max_pool_with_argmax": [custom.resolve_max_pool_with_argmax],
    "resolve_customop_splitv": [custom.resolve_split_v],
}
_PREPARING = {
    INT32_PADDINGS: [lowering.narrow_paddings],
    "fold_add_v2": [
        _if(custom.resolve_add, lambda op: all(map(is_constant, op.sources))),
        # What was an AddV2 looks like any other ADD.
        *_fold("ADD"),
    ],
    **_RESOLVING,
    "resolve_former_customop": [custom.resolve_broadcast_to],
    "fold_cast": _fold("CAST"),
    "fold_densify": [_on(constants.decode_weights, "DENSIFY")],
    "fold_dequantize": [_on(constants.decode_weights, "DEQUANTIZE")],
    "fold_dwconv": _fold("DEPTHWISE_CONV_2D"),
    "fold_fully_connected": _fold("FULLY_CONNECTED"),
    "fold_gather": _fold("GATHER"),
    "fold_mul": _fold("MUL"),
    "fold_reshape": _fold("RESHAPE"),
    "fold_shape": [_on(constants.fold_shape, "SHAPE")],
    "fold_sparse_to_dense": _fold("SPARSE_TO_DENSE"),
    "fold_squeeze": _fold("SQUEEZE"),
    "common_subexpression_elimination": [redundancy.merge_duplicates],
    "remove_fakequant": [rounding.remove_fake_quant],
    "remove_gather_guard": [redundancy.remove_gather_guard],
    "remove_qdq_for_mpo": [rounding.remove_first_quantize_pair],
    "remove_quantdequant": [rounding.remove_quantize_pair],
    "remove_redundant_quantize": [rounding.merge_quantizes],
    "remove_unnecessary_add": [_on(redundancy.remove_neutral_arithmetic, "ADD")],
    "remove_unnecessary_reshape": [_on(redundancy.remove_idle_reshape, "RESHAPE")],
    "remove_unnecessary_slice": [_on(redundancy.remove_idle_copy, "SLICE")],
    "remove_unnecessary_strided_slice": [_on(redundancy.remove_idle_copy, "STRIDED_SLICE")],
    "remove_unnecessary_split": [_on(redundancy.remove_single_part, "SPLIT")],
    "remove_redundant_reshape": [_after(_on(reshapes.merge_reshapes, "RESHAPE"), "RESHAPE")],
    "remove_redundant_transpose": _CANCEL_TRANSPOSES,
    "remove_unnecessary_transpose": [
        transposes.merge_transposes_across_reshape,
        _after(redundancy.remove_idle_transpose, "RESHAPE"),
    ],
    "fuse_mean_with_mean": [arithmetic.merge_means],
    "fuse_transpose_with_mean": [fusions.fold_transpose_into_mean],
    "fuse_instnorm": [
        _if(norms.centre_before_scaling, lambda op: rank(op.outputs[0]) == 4),
        _after(_on(activations.fuse_roots, "POW"), "ADD", "MEAN"),
        norms.fuse_instance_norm,
        _after(weights.fold_mul_into_layer, "INSTANCE_NORM"),
        _after(weights.fold_add_into_layer, "INSTANCE_NORM"),
    ],
    "fuse_prelu": [activations.fuse_prelu],
    "fuse_gelu": [activations.fuse_gelu],
    "replace_with_fc_gelu_fc": [fusions.restore_gelu_between_layers],
    "fuse_rsqrt": [_on(activations.fuse_roots, "DIV")],
    "transform_min_max_to_relu6": [
        _after(_on(activations.fuse_clamps, "MAXIMUM"), "MINIMUM"),
        _after(_on(activations.fuse_clamps, "MINIMUM"), "MAXIMUM"),
    ],
    "transform_min_relu_to_relu6": [
        _after(_on(activations.fuse_clamps, "RELU"), "MINIMUM"),
        _after(_on(activations.fuse_clamps, "MINIMUM"), "RELU"),
    ],
}
_MOVING = {
    "convert_nchw_to_nhwc": [
        *(rule for rules in _RESOLVING.values() for rule in rules),
        *_CANCEL_TRANSPOSES,
        layout.change_layout,
    ],
    "forward_transpose_op": [*_CANCEL_TRANSPOSES, layout.change_layout],
}
_BATCH_NORMS = {
    "fuse_batchnorm_with_conv": [_after(fusions.fold_batch_norm, "MUL", "CONV_2D")],
    "fuse_batchnorm_with_dwconv": [_after(fusions.fold_batch_norm, "MUL", "DEPTHWISE_CONV_2D")],
    "fuse_batchnorm_with_tconv": [_after(fusions.fold_batch_norm, "MUL", "TRANSPOSE_CONV")],
}
_FUSING = {
    "fuse_mul_with_conv": [_after(weights.fold_mul_into_layer, "CONV_2D")],
    "fuse_mul_with_fullyconnected": [_after(weights.fold_mul_into_layer, "FULLY_CONNECTED")],
    "fuse_mul_with_div": [fusions.merge_mul_into_div],
    "fuse_add_with_conv": [_after(weights.fold_add_into_layer, "CONV_2D")],
    "fuse_add_with_fully_connected": [_after(weights.fold_add_into_layer, "FULLY_CONNECTED")],
    "fuse_add_with_tconv": [_after(weights.fold_add_into_layer, "TRANSPOSE_CONV")],
    "fuse_slice_with_tconv": [fusions.fold_slice_into_transpose_conv],
    "fuse_horizontal_fc_layers": [fusions.merge_parallel_layers],
    "fuse_activation_function": [
        _if(
            _on(activations.fuse_activation, "RELU", "RELU6", "RELU_N1_TO_1"),
            lambda op: not _follows(op, "TRANSPOSE_CONV"),
        )
    ],
    "replace_sub_with_add": [arithmetic.sub_to_add],
    "substitute_padv2_to_pad": [padding.pad_with_zeros_before_max_pool, lowering.zero_padv2_to_pad],
}
_SUBSTITUTING = {
    "unroll_unidirseqlstm": [lstm.unroll_lstm],
    "fuse_add_to_fullyconnected_bias": [fusions.fold_earlier_add],
    "fuse_mul_to_fullyconnected_weights": [fusions.fold_earlier_mul],
    "make_batchnorm_gamma_positive": [lowering.make_gamma_positive],
    "substitute_pack_to_reshape": [_on(reshapes.pack_to_reshape, "PACK")],
    "substitute_splitv_to_split": [lowering.split_v_to_split],
    "substitute_squeeze_to_reshape": [_on(reshapes.squeeze_to_reshape, "SQUEEZE")],
    "substitute_strided_slice_to_reshape": [_on(reshapes.whole_copy_to_reshape, "STRIDED_SLICE")],
    "substitute_transpose_to_reshape": [reshapes.transpose_to_reshape],
    "transform_sqrt_div_to_rsqrt_mul": [arithmetic.sqrt_div_to_rsqrt_mul],
    "forward_reshape_to_unaryop": [_after(reshapes.move_reshape_past_elementwise, "RESHAPE")],
}
_LOWERING = {
    "replace_non_const_fc_with_batch_matmul": [lowering.fully_connected_to_batch_matmul],
    "replace_cw_mul_add_with_depthwise_conv": [lowering.batch_norm_to_depthwise],
    "decompose_hardswish": [lowering.decompose_hard_swish],
    "decompose_softmax": [lowering.decompose_softmax],
    SPLIT_ACTIVATION: [lowering.split_activation],
}
_STORING = {
    "expand_broadcast_const": [lowering.expand_constant],
    "shuffle_weight_to_16x1float32": [lowering.shuffle_weights],
}
# Each stage's rules join in once those before have run out, so that a pattern is found before a part of it
# is rewritten. The earlier ones go on, as they do when ONE restarts its list.
_STAGES = (_PREPARING, _MOVING, _BATCH_NORMS, _FUSING, _SUBSTITUTING, _LOWERING, _STORING)
RULES = {flag: rules for stage in _STAGES for flag, rules in stage.items()}


def apply_passes(graph: Graph, flags: Collection[str]) -> tuple[Graph, Counter[str]]:
    """The rewritten graph, and how many changes each flag made. Operators that nothing reads are removed."""
    drafts, fired = open_drafts(graph), Counter[str]()
    for side, convert in (("input", layout.inputs_to_nhwc), ("output", layout.outputs_to_nhwc)):
        if (flag := f"nchw_to_nhwc_{side}_shape") in flags and "convert_nchw_to_nhwc" in flags:
            fired[flag] = convert(drafts[0])
            fired["convert_nchw_to_nhwc"] += fired[flag]
    rules: list[Rule] = []
    with doubtful_shapes_hidden(drafts):
        for stage in _STAGES:
            joining = [replace(rule, name=flag) for flag in stage if flag in flags for rule in stage[flag]]
            rules += joining
            for draft in drafts if joining else ():
                fired += apply_rules(draft, rules)
    if "remove_duplicate_const" in flags:
        fired["remove_duplicate_const"] = sum(map(fusions.merge_equal_constants, drafts))
    name_new_tensors(graph, drafts)
    return close_drafts(graph, drafts), +fired
