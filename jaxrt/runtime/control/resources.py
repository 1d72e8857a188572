"""Resource variables: VAR_HANDLE, READ_VARIABLE and ASSIGN_VARIABLE."""

from dataclasses import dataclass
from typing import Any

import jax

from ...errors import ModelError, quoted
from ...ops.core.node import Node
from ..frame import Frame


@jax.tree_util.register_static
@dataclass(frozen=True)
class Handle:
    """A resource tensor's value: a key of the state. Static, so that it passes through loops."""

    key: str


def run(frame: Frame, node: Node, operands: list[Any]) -> tuple[Any, ...]:
    if node.operator.kind == "VAR_HANDLE":
        names = (node.operator.options.get(option) or "" for option in ("container", "shared_name"))
        return (Handle("resource:" + "/".join(names)),)
    key = operands[0].key
    if node.operator.kind == "ASSIGN_VARIABLE":
        frame.state[key] = operands[1]
        return ()
    if key not in frame.state:
        raise ModelError(f"it reads {quoted(key)} before anything assigns it")
    return (frame.state[key],)
