"""Stand in for ONE's model2nnpkg, as a step of one-pack: copy a model into a folder with a manifest."""

import json
import shutil
from pathlib import Path

import click

from ...errors import ModelError, printable, quoted
from ...io.file_kinds import MANIFEST
from ...io.files import atomic_path, check_output, together, writing
from .conventions import Flag, failing_with, stand_in

_VERSION = {"major-version": "1", "minor-version": "2", "patch-version": "0"}


@stand_in(
    "model2nnpkg", [Flag("-o", "The folder for the package.", required=True), Flag("model", "Its model.")]
)
def command(o: str, model: str) -> None:
    """Make an nnpackage, named after its one model."""
    from ...circle import read_graph

    source = Path(model)
    package, kind = Path(o, source.stem), source.suffix[1:]
    with failing_with(1):
        if not (kind and source.is_file()):
            raise ModelError(
                f"{quoted(model)} should be a model file with an extension, which gives its type"
            )
        if kind in ("circle", "tflite"):  # any other is a back end's own format
            read_graph(source)
        with writing(package):
            (package / MANIFEST).parent.mkdir(parents=True, exist_ok=True)
        check_output(package / source.name, [source])
        manifest = _VERSION | {"configs": [""], "models": [source.name], "model-types": [kind]}
        with together():
            with atomic_path(package / source.name) as scratch:
                shutil.copyfile(source, scratch)
            with atomic_path(package / MANIFEST) as scratch:
                scratch.write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
    click.echo(printable(f"Generated nnpackage {source.stem} in {o}"))
