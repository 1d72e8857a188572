"""Run the stand-ins one after another, and keep a log as ONE's drivers do."""

import io
import shlex
import sys
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from typing import TextIO

from ...io.files import atomic_path

Step = tuple[str, list[str]]
"""A tool and its arguments."""


class _Tee(io.StringIO):
    """Passes text on with a prefix on each line, and copies it to the log."""

    def __init__(self, stream: TextIO, log: TextIO, prefix: str) -> None:
        super().__init__()
        self._streams, self._prefix, self._starts_line = (stream, log), prefix, True

    def write(self, text: str) -> int:
        for line in str.splitlines(text, keepends=True):
            for stream in self._streams:
                stream.write(self._prefix * self._starts_line + line)
            self._starts_line = line.endswith("\n")
        return len(text)

    def flush(self) -> None:
        self._streams[0].flush()


def run_steps(steps: list[Step], log_path: str) -> int:
    """Stops at the first tool that fails, and returns its status."""
    log = io.StringIO()
    try:
        for tool, words in steps:
            log.write(shlex.join([tool, *words]) + "\n")
            name = tool.replace("-", "_")
            tool_command = import_module(f".{name}", __package__).command
            output, errors = _Tee(sys.stdout, log, ""), _Tee(sys.stderr, log, f"{name}: ")
            with redirect_stdout(output), redirect_stderr(errors):
                if status := tool_command.main(words, prog_name=tool, standalone_mode=False):
                    return int(status)
        return 0
    finally:
        with atomic_path(log_path) as scratch:
            scratch.write_text(log.getvalue(), encoding="utf-8", errors="backslashreplace")
