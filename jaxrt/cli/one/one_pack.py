"""Stand in for ONE's one-pack: run model2nnpkg, and log it."""

from .driver import PATHS, QUIET, SHORT, Options, driver, log_path, run_steps

_PATHS = PATHS | {"output_path": "The folder in which the package is made. Required."}


@driver("one-pack", _PATHS, QUIET, {}, SHORT)
def command(options: Options, config: str | None) -> int:
    """Put a model into an nnpackage, with ONE's flags."""
    log = log_path(options, config)
    return run_steps([("model2nnpkg", ["-o", options["output_path"], options["input_path"]])], log)
