"""Where the pieces of a calibration are gathered."""

from collections.abc import Callable, Mapping
from typing import Any

from ..data.records import Records
from .pieces import Carried, Piece, Pile, joined


class Ledger:
    """This one keeps them in memory alone. A Checkpoint also keeps them on disk."""

    needs_checksums = False

    def __init__(self) -> None:
        self._pile = Pile()

    @property
    def pieces(self) -> list[Piece]:
        return self._pile.pieces

    @property
    def count(self) -> int:
        """Of the records that are done."""
        return sum(piece.stop - piece.start for piece in self.pieces)

    @property
    def carried(self) -> Carried:
        return self.pieces[-1].carried if self.pieces else Carried()

    def remaining(self, records: Records, terms: Callable[[], Mapping[str, Any]], progress: bool) -> Records:
        """The records that are still to be measured. `terms` gives all else that the result depends on."""
        return records

    def tick(self) -> bool:
        """Call as the work goes on. True when it is time to add what is done, and to `save`."""
        return False

    def add(self, piece: Piece) -> None:
        self._pile.add(piece)

    def save(self) -> None:
        pass

    def whole(self) -> Piece:
        return joined(self.pieces)
