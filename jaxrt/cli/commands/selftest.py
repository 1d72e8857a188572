"""Check and time this machine's device: `jaxrt selftest`."""

import json

import click

from ...errors import JaxrtError
from ..process import prepare_jax


@click.command(short_help="Check and time jaxrt on this machine's GPU or CPU.")
@click.option("--device", type=click.Choice(["cpu", "gpu"]), help="Default: the best there is.")
@click.option("--quick", is_flag=True, help="A small network, whose speed means nothing.")
def command(device: str | None, quick: bool) -> None:
    """Hold the device's results to the CPU's and NumPy's, kill and resume a run, and time calibration.

    The network is a ResNet-18 with random weights, so nothing is downloaded. If PyTorch is installed, it is
    timed on the same work. The report goes to stdout as JSON, and the exit status is 1 if a check fails.

    \b
        jaxrt selftest --device gpu > report.json
    """
    prepare_jax(compile_cache=False)
    from ...pipelines.selftest import selftest

    report = selftest(device, quick, lambda step: click.echo(step, err=True))
    click.echo(json.dumps(report, indent=2))
    if failed := [name for name, fault in report["faults"].items() if fault]:
        raise JaxrtError(f"these checks failed on {report['device']}: {', '.join(failed)}")
