"""Stand in for ONE's circle2circle: rewrite a model with the passes that the flags name."""

from typing import Any

import click

from ...errors import JaxrtError
from ...io.files import check_output
from ...optimizer.one.flags import CIRCLE2CIRCLE_SWITCHES
from .conventions import VERBOSE, Flag, failing_with, stand_in

_SPARSIFY = ("tensor", "block_size", "traversal_order", "format", "block_map")
_FLAGS = [
    *(Flag(f"--{name}", help, values=0) for name, help in sorted(CIRCLE2CIRCLE_SWITCHES.items())),
    Flag("--change_outputs", "The tensors to return instead, with commas between: as many as before."),
    Flag("--exp_disable_sep_transposeconv_actfunc", "Leave a TRANSPOSE_CONV's activation fused.", values=0),
    *(Flag(f"--sparsify_{name}", "Accepted; does nothing.") for name in _SPARSIFY),
    Flag("--generate_profile_data", "Write the source and operator tables.", values=0),
    Flag("--mute_warnings", "Do not say which passes did nothing.", values=0),
    Flag("--disable_validation", "Do not check the result against the original.", values=0),
    VERBOSE,
    Flag("input", "The model to read."),
    Flag("output", "The model to write."),
]


@stand_in("circle2circle", _FLAGS, usage_to_stderr=True)
def command(input: str, output: str, **flags: Any) -> None:
    """Rewrite a model with chosen passes, with ONE's flags."""
    from ...circle import read_graph, write_graph
    from ...pipelines.circle2circle import circle2circle

    if flags["sparsify_tensor"] and not flags["sparsify_block_size"]:
        raise JaxrtError("--sparsify_tensor needs --sparsify_block_size")
    check_output(output, [input])
    with failing_with(1):
        graph = read_graph(input)
    graph, idle = circle2circle(
        graph,
        [name for name in (*CIRCLE2CIRCLE_SWITCHES, "sparsify_tensor") if flags[name]],
        outputs=flags["change_outputs"].split(",") if flags["change_outputs"] else (),
        split_activations=not flags["exp_disable_sep_transposeconv_actfunc"],
        profile=flags["generate_profile_data"],
        check=not flags["disable_validation"],
    )
    write_graph(graph, output)
    for reason, names in () if flags["mute_warnings"] else idle.items():
        click.echo(f"did nothing, {reason}: {' '.join(f'--{name}' for name in sorted(names))}", err=True)
