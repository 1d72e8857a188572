"""The figures as a Markdown page: the targets, then each model."""

import math
from collections.abc import Callable

from tables import markdown
from targets import MB, Figures, judge, memory_limit, table_growth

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
        rows = {name: cells for name, model in figures["models"].items() if (cells := cells_of(model))}
        if rows:
            header = list(dict.fromkeys(title for cells in rows.values() for title in cells))
            lines = [[name, *(cells.get(title, "") for title in header)] for name, cells in rows.items()]
            parts += [caption, markdown(["Model", *header], lines)]
    return "\n\n".join(parts + [f"**FAILED:** {failure}" for failure in figures["failures"]])


def _ms(seconds: float, against: float | None = None) -> str:
    digits = max(0, 2 - math.floor(math.log10(1e3 * seconds)))
    return f"{1e3 * seconds:.{digits}f}" + (f" ({seconds / against:.2f}x)" if against else "")


def _beside_peers(model: Figures) -> Cells:
    cells = {}
    if times := model.get("in-memory"):
        cells["LiteRT inference"] = _ms(times["litert"])
        cells["jaxrt, in memory"] = _ms(times["jaxrt"], times["litert"])
        cells["LiteRT calibration"] = _ms(times["litert_calibration"], times["litert"])
    if times := model.get("hdf5"):
        cells["jaxrt, HDF5 to HDF5"] = _ms(times["jaxrt"], times["litert"])
    if times := model.get("gradients"):
        cells["jaxrt, gradient"] = _ms(times["gradient"], times["litert"])
    return cells and {"Tensors": model["tensors"], "Records a pass": model["records"], **cells}


def _beside_jaxrt(model: Figures) -> Cells:
    cells = {}
    if times := model.get("cores"):
        cells["jaxrt, two cores"] = _ms(times["two"], times["one"])
    if times := model.get("run"):
        cells["`model(x)`"] = _ms(times["call"], times["minmax"])
        cells["`run`"] = _ms(times["run"], times["minmax_files"])
    for section in ("histograms", "compare"):
        if times := model.get(section):
            cells[f"jaxrt, {section}"] = _ms(times["jaxrt"], times["minmax"])
    for peer, title in (("onert", "onert inference"), ("onnxruntime", "ONNX Runtime's calibrator")):
        if times := model.get("peers", {}).get(peer):
            cells[title] = "fails" if "fails" in times else _ms(times["peer"], times["jaxrt"])
    return cells


def _integers(model: Figures) -> Cells:
    times = model.get("integers") or {}
    return {dtype: _ms(seconds, times["float32"]) for dtype, seconds in times.items()}


def _commands(model: Figures) -> Cells:
    cells = {}
    if times := model.get("command"):
        cells["The script"] = f"{times['script']:.2f}"
        for state in ("cold", "warm"):
            cells[f"jaxrt, {state}"] = f"{times[state]:.2f} ({times[state] / times['script']:.2f}x)"
    if times := model.get("one-record"):
        cells |= {f"One record, {state}": f"{times[state]:.2f}" for state in ("cold", "warm")}
        cells["`import jax`"] = f"{times['import']:.2f}"
    return cells


def _memory(model: Figures) -> Cells:
    if not (found := model.get("peak-memory")):
        return {}
    return {
        "N": f"{found['records']:,}",
        "N records": f"{found['few'] / MB:.0f}",
        "10N records": f"{found['many'] / MB:.0f}",
        "The range table grows by": f"{table_growth(model) / MB:.1f}",
        "Limit": f"{memory_limit(model) / MB:.0f}",
    }


_TABLES: list[tuple[str, Callable[[Figures], Cells]]] = [
    (
        "Seconds from a process's start to its exit, on two cores. The script is `litert_script.py`, on the "
        "same records as `jaxrt calibrate`. Cold is with an empty compile cache.",
        _commands,
    ),
    (
        "Milliseconds a record on one core, and in brackets against LiteRT's inference in the same race.",
        _beside_peers,
    ),
    (
        "Milliseconds a record, and in brackets against jaxrt's min/max on one core in the same race.",
        _beside_jaxrt,
    ),
    ("Milliseconds a record for `run` on one core, from HDF5 to HDF5.", _integers),
    ("Peak resident memory of `jaxrt calibrate` on one core, in MB.", _memory),
]
