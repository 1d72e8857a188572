"""What the passes over a model's stages share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ...graph.batch import Batch
from ...graph.edit.draft import Draft, Op
from ...runtime.progress import progress_bar
from ...runtime.runner import RunOptions
from .checkpoint import Checkpoint
from .parts import Parts
from .stages import Stage, Stream, stages_for


@dataclass(frozen=True)
class Job:
    """`records` are for the subgraph `entry`, by shape."""

    entry: int
    records: Sequence[Batch]
    running: RunOptions
    progress: bool = False
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    parts: Parts = field(default_factory=Parts)

    def stream(self, draft: Draft) -> Stream:
        return Stream(draft, self.records, self.parts, self.running)

    def stages(self, draft: Draft, layers: Sequence[Op], work: str) -> Iterator[Stage]:
        with progress_bar(len(layers), self.progress, unit=f"layers {work}") as bar:
            for stage in stages_for(draft, layers):
                yield stage
                bar.update(len(stage.layers))
