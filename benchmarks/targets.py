"""The speed targets, and whether the figures meet them."""

import math
from collections.abc import Callable
from statistics import geometric_mean
from typing import Any, NamedTuple

from tables import H100_TARGET, gpu_verdict, verdict
from zoo import RECORD_MINMAX_RATIOS

Figures = dict[str, Any]
Finding = tuple[str, str] | None
"""What was measured, and the verdict."""

MB = 1e6
# Words such as "linear" need a number to be judged by.
_LINEAR_EXPONENT = 1.15
_SAME_TIME = 1.25
_MEMORY_NOISE = 0.05


class Row(NamedTuple):
    what: str
    target: str
    measured: str
    verdict: str


def having(figures: Figures, section: str) -> dict[str, Figures]:
    return {name: model for name, model in figures["models"].items() if model.get(section)}


def ratios(figures: Figures, section: str, top: str, bottom: str) -> dict[str, float]:
    return {name: m[section][top] / m[section][bottom] for name, m in having(figures, section).items()}


def _scope(models: dict[str, Any]) -> str:
    return "" if models.keys() == RECORD_MINMAX_RATIOS.keys() else f" on {', '.join(models)} alone"


def _mean(
    section: str, top: str, bottom: str, low: float = 0, high: float = math.inf
) -> Callable[..., Finding]:
    def find(figures: Figures) -> Finding:
        if not (found := ratios(figures, section, top, bottom)):
            return None
        mean = geometric_mean(found.values())
        spread = f"{min(found.values()):.2f} to {max(found.values()):.2f}"
        return f"{mean:.2f}x ({spread})", verdict(low <= mean <= high) + _scope(found)

    return find


def _ahead(figures: Figures) -> Finding:
    if not (found := ratios(figures, "in-memory", "jaxrt", "litert_calibration")):
        return None
    behind = [name for name, ratio in found.items() if ratio >= 1]
    measured = f"ahead on {len(found) - len(behind)} of {len(found)}"
    return measured + (f"; behind on {', '.join(behind)}" if behind else ""), verdict(not behind) + _scope(
        found
    )


def _export(figures: Figures) -> Finding:
    if not (found := figures.get("export")):
        return None
    each = 1e6 * found["save"] / (found["runs"] * found["tensors"])
    return f"{each:.2f} us ({found['runs']:,} runs of {found['model']})", verdict(each <= 5)


def _loading(figures: Figures) -> Finding:
    found = figures.get("export")
    return (
        (f"{found['load']:.3f} s ({found['tensors']} tensors)", verdict(found["load"] < 1)) if found else None
    )


def _process(state: str, limit: float) -> Callable[..., Finding]:
    def find(figures: Figures) -> Finding:
        if not (found := figures["models"].get("resnet18", {}).get("start-up")):
            return None
        seconds, alone = found["best"][state], found["one_core"][state]
        return f"{seconds:.1f} s on {found['cores']} cores ({alone:.1f} s on one)", verdict(seconds <= limit)

    return find


def _operators(figures: Figures) -> Finding:
    if not figures.get("compile"):
        return None
    points = figures["compile"]["operators"]
    (few, short), (many, long) = points[0], points[-1]
    exponent = math.log(long / short) / math.log(many / few)
    listed = ", ".join(f"{count:,}: {seconds:.1f} s" for count, seconds in points)
    return f"{listed}; exponent {exponent:.2f}", verdict(exponent <= _LINEAR_EXPONENT)


def _weights(figures: Figures) -> Finding:
    if not figures.get("compile"):
        return None
    points = figures["compile"]["weight_bytes"]
    listed = ", ".join(f"{size / MB:.1f} MB: {seconds:.2f} s" for size, seconds in points)
    return listed, verdict(points[-1][1] <= _SAME_TIME * points[0][1])


def table_growth(model: Figures) -> int:
    """Two float32 for each tensor of the nine tenths of the records that the longer run adds."""
    return 9 * model["peak-memory"]["records"] * model["tensors"] * 8


def memory_limit(model: Figures) -> float:
    return 600 * MB + 3 * model["weight_bytes"]


def _growth(figures: Figures) -> Finding:
    if not (models := having(figures, "peak-memory")):
        return None
    excess = {
        name: (model["peak-memory"]["many"] - table_growth(model)) / model["peak-memory"]["few"] - 1
        for name, model in models.items()
    }
    worst = max(excess, key=excess.__getitem__)
    measured = f"at most {excess[worst]:+.1%} beyond it ({worst})"
    return measured, verdict(excess[worst] <= _MEMORY_NOISE) + _scope(models)


def _peak(figures: Figures) -> Finding:
    if not (models := having(figures, "peak-memory")):
        return None
    peaks = {name: max(m["peak-memory"]["few"], m["peak-memory"]["many"]) for name, m in models.items()}
    worst = max(peaks, key=lambda name: peaks[name] / memory_limit(models[name]))
    peak, limit = peaks[worst], memory_limit(models[worst])
    return f"at worst {peak / MB:.0f} MB of {limit / MB:.0f} ({worst})", verdict(peak <= limit) + _scope(
        models
    )


def _gpu(figures: Figures) -> Finding:
    found = figures.get("gpu")
    return (f"{found['rate']:,.0f} on {found['device']}", gpu_verdict(found)) if found else None


_PROCESS = "`jaxrt calibrate` on resnet18's 8 records, whole process"
_TARGETS = [
    (
        "Records in memory, one core",
        "at most 1.4x LiteRT inference",
        _mean("in-memory", "jaxrt", "litert", high=1.4),
    ),
    ("Records in memory, one core", "ahead of LiteRT calibration on every model", _ahead),
    (
        "HDF5 in to HDF5 out, one core",
        "at most 2x LiteRT inference",
        _mean("hdf5", "jaxrt", "litert", high=2),
    ),
    ("Two cores against one", "at least 1.7x", _mean("cores", "one", "two", low=1.7)),
    ("Export", "at most 5 us per range", _export),
    ("Loading our own file of 10,000 runs", "under a second", _loading),
    (_PROCESS, "at most 6 s cold", _process("cold", 6)),
    (_PROCESS, "at most 3 s with a warm compile cache", _process("warm", 3)),
    ("Compile time", f"linear up to 3,000 operators (exponent at most {_LINEAR_EXPONENT})", _operators),
    ("Compile time", f"independent of weight size (within {_SAME_TIME}x)", _weights),
    (
        "Peak memory at ten times the records",
        f"grows only by the range table (within {_MEMORY_NOISE:.0%})",
        _growth,
    ),
    ("Peak memory", "at most 600 MB plus three times the weights", _peak),
    (
        "One H100, float32, ResNet-18, records in host memory",
        f"at least {H100_TARGET:,} records a second",
        _gpu,
    ),
    (
        "A histogram method",
        "at most 3x min/max calibration",
        _mean("histograms", "jaxrt", "minmax", high=3),
    ),
    (
        "`compare`, float against uint8",
        "at most 4x min/max calibration",
        _mean("compare", "jaxrt", "minmax", high=4),
    ),
    (
        "A gradient by all weights and inputs",
        "at most 4 forward passes",
        _mean("gradients", "gradient", "forward", high=4),
    ),
]


def judge(figures: Figures) -> list[Row]:
    rows = []
    for what, target, find in _TARGETS:
        measured, outcome = find(figures) or ("not measured", "")
        rows.append(Row(what, target, measured, "not judged" if outcome and figures["quick"] else outcome))
    return rows
