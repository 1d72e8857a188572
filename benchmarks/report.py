"""The figures as a Markdown page: the targets, then each model."""

import math
from collections.abc import Callable

from tables import markdown
from targets import MB, Figures, judge, memory_limit, table_growth
from zoo import RECORD_MINMAX_RATIOS

Cells = dict[str, str]


def page(figures: Figures) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in figures["versions"].items())
    parts = [
        f"{figures['processor']}; {versions}."
        + (" **A quick run: the figures mean nothing.**" if figures["quick"] else ""),
        markdown(["What", "Target", "Measured", "Verdict"], judge(figures)),
        "A ratio is the geometric mean over the models, with the lowest and the highest in brackets.",
    ]
    for caption, cells_of in _TABLES:
        rows = {name: cells for name, model in figures["models"].items() if (cells := cells_of(name, model))}
        if rows:
            header = list(dict.fromkeys(title for cells in rows.values() for title in cells))
            lines = [[name, *(cells.get(title, "") for title in header)] for name, cells in rows.items()]
            parts += [caption, markdown(["Model", *header], lines)]
    return "\n\n".join(parts + [f"**FAILED:** {failure}" for failure in figures["failures"]])


def _ms(seconds: float, against: float | None = None) -> str:
    digits = max(0, 2 - math.floor(math.log10(1e3 * seconds)))
    return f"{1e3 * seconds:.{digits}f}" + (f" ({seconds / against:.2f}x)" if against else "")


def _beside_peers(name: str, model: Figures) -> Cells:
    cells = {}
    if times := model.get("in-memory"):
        cells["LiteRT inference"] = _ms(times["litert"])
        cells["jaxrt, in memory"] = _ms(times["jaxrt"], times["litert"])
        cells["LiteRT calibration"] = _ms(times["litert_calibration"], times["litert"])
        if ratio := RECORD_MINMAX_RATIOS.get(name):
            cells["record-minmax, estimated"] = _ms(ratio * times["litert"], times["litert"])
    if times := model.get("hdf5"):
        cells["jaxrt, HDF5 to HDF5"] = _ms(times["jaxrt"], times["litert"])
    return cells and {"Tensors": model["tensors"], "Records a pass": model["records"], **cells}


def _beside_jaxrt(name: str, model: Figures) -> Cells:
    cells = {}
    if times := model.get("cores"):
        cells["jaxrt, two cores"] = _ms(times["two"], times["one"])
    for section in ("histograms", "compare"):
        if times := model.get(section):
            cells[f"jaxrt, {section}"] = _ms(times["jaxrt"], times["minmax"])
    for peer, title in (("onert", "onert inference"), ("onnxruntime", "ONNX Runtime's calibrator")):
        if times := model.get("peers", {}).get(peer):
            cells[title] = "fails" if "fails" in times else _ms(times["peer"], times["jaxrt"])
    return cells


def _gradients(name: str, model: Figures) -> Cells:
    if not (times := model.get("gradients")):
        return {}
    return {"Forward": _ms(times["forward"]), "Gradient": _ms(times["gradient"], times["forward"])}


def break_even(process: float, records: int, ours: float, theirs: float) -> int | None:
    """From a whole process over `records`, and each side's seconds a record. None: jaxrt never catches up."""
    return math.floor(max(0.0, process - records * ours) / (theirs - ours)) + 1 if ours < theirs else None


def _start_up(name: str, model: Figures) -> Cells:
    if not (found := model.get("start-up")):
        return {}
    cells = {f"{state.title()}, s": f"{seconds:.1f}" for state, seconds in found["one_core"].items()}
    if (times := model.get("hdf5")) and (ratio := RECORD_MINMAX_RATIOS.get(name)):
        for state, seconds in found["one_core"].items():
            records = break_even(seconds, found["records"], times["jaxrt"], ratio * times["litert"])
            cells[f"Ahead from, {state}"] = f"{records:,}" if records else "never"
    return cells


def _memory(name: str, model: Figures) -> Cells:
    if not (found := model.get("peak-memory")):
        return {}
    return {
        "N": f"{found['records']:,}",
        "N records": f"{found['few'] / MB:.0f}",
        "10N records": f"{found['many'] / MB:.0f}",
        "The range table grows by": f"{table_growth(model) / MB:.1f}",
        "Limit": f"{memory_limit(model) / MB:.0f}",
    }


_TABLES: list[tuple[str, Callable[[str, Figures], Cells]]] = [
    (
        "Milliseconds a record on one core, and in brackets against LiteRT's inference in the same race. "
        "record-minmax was not run: it is LiteRT's time here, scaled by their ratio in an earlier run.",
        _beside_peers,
    ),
    (
        "Milliseconds a record, and in brackets against jaxrt's min/max on one core in the same race.",
        _beside_jaxrt,
    ),
    ("Milliseconds for a jitted call on one record and one core.", _gradients),
    (
        "The whole `jaxrt calibrate` process on the stored records and one core, and the number of "
        "records from which it beats the estimate for record-minmax, whose own start-up is taken as nothing.",
        _start_up,
    ),
    ("Peak resident memory of `jaxrt calibrate` on one core, in MB.", _memory),
]
