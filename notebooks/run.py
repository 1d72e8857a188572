"""Execute the notebooks, with the Python that runs this script.

pip install ".[notebooks]" && python notebooks/run.py [--write] [FILE...]
"""

import os
import re
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import click
import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from nbformat import NotebookNode

from jaxrt.io.files import atomic_path

FOLDER = Path(__file__).resolve().parent
OPTIONAL = ("torch", "tico", "timm", "skimage")  # a notebook that imports one is skipped without all
CELL_SECONDS = 1200
MOST_BYTES = 250_000
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}
# Python prints a warning after the path of its source file, and follows it with the source line.
_WARNING = re.compile(r"^\S.*:\d+: (\w*Warning: .*\n)(?:  \S.*\n)?", re.MULTILINE)
_NO_WIDGETS = re.compile(r"^TqdmWarning: IProgress not found.*\n", re.MULTILINE)  # about this machine
_PICTURE = re.compile(r'"image/(?:png|jpeg)": "[^"]*"')
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def missing_packages(notebook: NotebookNode) -> list[str]:
    code = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "code")
    imported = re.findall(r"^\s*(?:import|from) (\w+)", code, re.MULTILINE)
    return [name for name in OPTIONAL if find_spec(name) is None] if {*imported} & {*OPTIONAL} else []


def execute(notebook: NotebookNode, folder: Path) -> None:
    # With no folders to search, "python3" is this interpreter, whatever kernels the user has installed.
    kernel = AsyncKernelManager(kernel_name="python3", kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = NotebookClient(
        notebook,
        kernel,
        timeout=CELL_SECONDS,
        startup_timeout=300,
        record_timing=False,
        coalesce_streams=True,
        force_raise_errors=True,
        store_widget_state=False,
    )
    with tempfile.TemporaryDirectory() as private:
        if os.name == "posix":  # no port that other users of the machine could reach
            kernel.transport, kernel.ip = "ipc", f"{private}/kernel"
        client.execute(cwd=str(folder), cleanup_kc=True)


def tidied(notebook: NotebookNode) -> str:
    """The file's text, the same from one run to the next if the results are."""
    notebook.metadata, notebook.nbformat_minor = nbformat.from_dict(METADATA), 5
    for number, cell in enumerate(notebook.cells):
        cell.id, cell.metadata = f"cell-{number}", NotebookNode()
        for output in cell.get("outputs", ()):
            if output.get("name") == "stderr":
                output.text = _WARNING.sub(r"\1", output.text)
                output.text = _NO_WIDGETS.sub("", output.text)
        if "outputs" in cell:
            cell.outputs = [output for output in cell.outputs if output.get("text") != ""]
    return nbformat.writes(notebook) + "\n"


def blemish(text: str) -> str | None:
    """What would keep this text from reading well on a code host."""
    if (size := len(text.encode())) > MOST_BYTES:
        return f"it takes {size:,} bytes, and may take {MOST_BYTES:,}. Make its pictures smaller."
    words = _PICTURE.sub("", text)
    for folder in (FOLDER.parent, Path(sys.prefix), Path(tempfile.gettempdir()), Path.home()):
        if folder != folder.parent and f"{folder.as_posix()}/" in words:
            return f"it shows a path of this machine, under {folder}"
    return None


def run(path: Path, write: bool) -> str | None:
    """Returns what went wrong."""
    try:
        notebook = nbformat.read(path, as_version=4)
    except (ValueError, nbformat.ValidationError) as error:
        return f"it is no notebook ({error})"
    if missing := missing_packages(notebook):
        click.echo(f"{path.name}: skipped, for want of {', '.join(missing)}")
        return None
    started = time.perf_counter()
    try:
        execute(notebook, path.resolve().parent)
    except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
        return _COLOUR.sub("", str(error))
    if write:
        text = tidied(notebook)
        if problem := blemish(text):
            return f"not written: {problem}"
        with atomic_path(path) as scratch:
            scratch.write_text(text, encoding="utf-8")
    click.echo(f"{path.name}: ran in {time.perf_counter() - started:.0f} s{', written' * write}")
    return None


@click.command()
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--write", is_flag=True, help="Store the outputs, without timestamps or machine details.")
def main(files: tuple[Path, ...], write: bool) -> None:
    """Execute FILES, or every notebook beside this script, in order. Exit with 1 if any fails."""
    failed = False
    for path in files or sorted(FOLDER.glob("*.ipynb")):
        if problem := run(path, write):
            click.echo(f"{path.name}: {problem}", err=True)
            failed = True
    sys.exit(failed)


if __name__ == "__main__":
    main()
