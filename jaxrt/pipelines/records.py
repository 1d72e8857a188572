"""Open a user's data as records for a model's inputs."""

from typing import Any

from ..data.options import DataOptions
from ..data.records import Records, records_for_subgraph
from ..runtime.model import Model, executable_of


def open_records(
    data: Any, model: Model, options: DataOptions | None = None, *, skips_bad: bool = False
) -> Records:
    executable = executable_of(model)
    return records_for_subgraph(data, executable.graph, executable.entry, options, skips_bad=skips_bad)
