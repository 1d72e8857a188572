"""Runs the examples of the README and the docs, as a reader would type them.

usage: python docs/run_examples.py [PAGE...]

A code block is an example if the line before it is `<!-- run -->`. A page's examples run in order, in a
scratch folder that holds examples/. Its Python blocks share their variables.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_EXAMPLE = re.compile(r"^<!-- run -->\n```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def as_program(page: Path) -> str:
    text = page.read_text(encoding="utf-8")
    examples = _EXAMPLE.findall(text)
    if len(examples) != text.count("<!-- run -->\n"):
        raise SystemExit(f"{page.name} has a mark that no code block follows")
    return "\n".join(
        code
        if language == "python"
        else f"__import__('subprocess').run(['bash', '-euo', 'pipefail', '-c', {code!r}], check=True)"
        for language, code in examples
    )


def passes(page: Path) -> bool:
    if not (program := as_program(page)):
        return True
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(ROOT / "examples", Path(scratch, "examples"))
        Path(scratch, "page.py").write_text(program, encoding="utf-8")
        done = subprocess.run(
            [sys.executable, "page.py"],
            cwd=scratch,
            env=os.environ | {"PATH": path, "MPLBACKEND": "agg"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
    print(f"{page.name}: failed\n{done.stdout}" if done.returncode else f"{page.name}: passed", flush=True)
    return done.returncode == 0


if __name__ == "__main__":
    pages = [Path(name) for name in sys.argv[1:]] or [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    with ThreadPoolExecutor(2) as pool:
        sys.exit(0 if all(list(pool.map(passes, pages))) else 1)
