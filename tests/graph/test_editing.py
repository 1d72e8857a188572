"""Draft, and the driver that applies rules to it."""

import numpy as np
import pytest
from builder import Builder, litert

from jaxrt.graph import Operator, validate
from jaxrt.graph.edit import draft as draft_module
from jaxrt.graph.edit.draft import Draft, computed
from jaxrt.graph.edit.driver import apply_rules, rule
from jaxrt.graph.edit.opening import close_drafts, open_drafts
from jaxrt.graph.edit.patterns import produced_by

X = np.float32([-2, 3])


def chain(kinds):
    b = Builder()
    x = b.input((2,))
    for kind in kinds:
        x = b.op(kind, [x], out=b.tensor((2,)))
    return b.graph(x)


@rule("NEG")
def cancel_negations(op, draft):
    if inner := produced_by(op.sources[0], "NEG"):
        draft.redirect({op.outputs[0]: inner.sources[0]})
    return bool(inner)


@rule("ABS")
def spell_out_abs(op, draft):
    x = op.sources[0]
    op.become(
        Operator("MAXIMUM", (), ()), [x, computed(x.copy(name="negated"), Operator("NEG", (), ()), [x])]
    )
    return True


def rewritten(graph, *rules):
    (draft,) = open_drafts(graph)
    fired = apply_rules(draft, rules)
    validate(result := close_drafts(graph, [draft]))
    return result, fired


def test_rules_run_until_none_fires_and_keep_the_function():
    graph = chain(["NEG", "ABS", "NEG", "NEG", "NEG"])
    result, fired = rewritten(graph, cancel_negations, spell_out_abs)
    assert fired == {"cancel_negations": 2, "spell_out_abs": 1}
    assert [op.kind for op in result.operators] == ["NEG", "MAXIMUM", "NEG"]
    assert [tensor.name for tensor in result.tensors] == ["t0", "t1", "t2", "t5"]
    assert litert(result, X)[0].tolist() == [-2, -3]


def test_a_new_reader_is_not_redirected_to_itself():
    draft = Draft(chain(["ABS", "EXP"]).subgraphs[0])
    value = draft.values[1]
    draft.redirect({value: computed(value.copy(), Operator("NEG", (), ()), [value])})
    assert [op.kind for op in draft.operators()] == ["ABS", "NEG", "EXP"]


@pytest.mark.parametrize("seed", range(5))
def test_readers_stay_true_under_random_edits(seed):
    rng, b = np.random.default_rng(seed), Builder()
    b.input((2,))
    for count in range(1, 30):
        b.op("ADD", rng.integers(count, size=2).tolist())
    draft = Draft(b.subgraph(29, 20))
    for _ in range(100):
        early, late = (draft.values[i] for i in sorted(rng.choice(30, 2, replace=False)))
        if rng.random() < 0.2:
            draft.redirect({late: early})
        elif rng.random() < 0.2:
            draft.outputs = [late, draft.outputs[0]]
        else:
            late.producer.inputs[int(rng.integers(2))] = early
        needed, pending = set(), list(draft.outputs)
        while pending:
            if (op := pending.pop().producer) and op not in needed:
                needed.add(op)
                pending += op.sources
        assert set(draft.operators()) == needed
        for value in draft.values:
            assert set(value.readers) & set(draft.originals) == {op for op in needed if value in op.sources}
            assert value.is_output == (value in draft.outputs)


@pytest.mark.parametrize(
    ("kinds", "each"), [(["ABS"], spell_out_abs), (["EXP", "NEG", "NEG"], cancel_negations)]
)
def test_the_work_grows_as_the_number_of_edits(kinds, each, monkeypatch):
    """Counted in looks at an operator's inputs, on chains that are too long for recursion."""
    looks, sources = [], draft_module.Op.sources.fget
    monkeypatch.setattr(draft_module.Op, "sources", property(lambda op: looks.append(1) or sources(op)))

    def work(edits):
        looks.clear()
        assert rewritten(chain(kinds * edits), each)[1] == {each.name: edits}
        return len(looks)

    assert work(2000) < 2.1 * work(1000)


def test_an_omitted_output_keeps_its_place():
    b = Builder()
    indices = b.tensor((1,), np.int32)
    b.op("TOPK_V2", [b.input((2,)), np.int32(1)], out=[-1, indices])
    result, _ = rewritten(b.graph(indices))
    assert result.operators[0].outputs == (-1, 0)
