"""Apply rewrite rules to a draft until none changes it."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from .draft import Draft, Op

_MOST_EDITS_PER_OPERATOR = 50


@dataclass(frozen=True)
class Rule:
    name: str
    kinds: frozenset[str] | None  # of the operators that it is tried on; None for all
    rewrite: Callable[[Op, Draft], bool]


def rule(*kinds: str) -> Callable[[Callable[[Op, Draft], bool]], Rule]:
    """Make a rule of a function that looks at an operator, may edit the draft, and says whether it did.

    Each edit must make the graph simpler in some way, or the driver would go on until its limit.
    """
    return lambda rewrite: Rule(rewrite.__name__, frozenset(kinds) or None, rewrite)


def apply_rules(draft: Draft, rules: Iterable[Rule]) -> Counter[str]:
    """Returns how often each rule fired. Of those that match an operator, the first is applied."""
    rules, fired, total = list(rules), Counter[str](), -1
    # Every edit leaves a valid graph, so rules that undo each other on some graph may just be stopped.
    limit = _MOST_EDITS_PER_OPERATOR * len(draft.operators())
    while total < fired.total():  # a pattern may reach further than an edit's neighbours
        total = fired.total()
        pending = draft.operators()[::-1]
        while pending and fired.total() < limit:
            op = pending.pop()
            if not (op.is_live and op.outputs):
                continue
            readers = [reader for value in op.outputs for reader in value.readers]
            for each in rules:
                if (each.kinds is None or op.kind in each.kinds) and each.rewrite(op, draft):
                    fired[each.name] += 1
                    pending += [*readers, op, *(value.producer for value in op.sources if value.producer)]
                    break
    return fired
