"""Stand in for ONE's one-import-tflite: run tflite2circle, and log it."""

from ...io.files import check_output
from .driver import PATHS, QUIET, SHORT, Options, driver, log_path, run_steps


@driver("one-import-tflite", PATHS, QUIET, {}, SHORT)
def command(options: Options, config: str | None) -> int:
    """Convert TFLite to Circle, with ONE's flags."""
    log = log_path(options, config)
    check_output(options["output_path"], [config])
    return run_steps([("tflite2circle", [options["input_path"], options["output_path"]])], log)
