"""The speed targets, and whether the figures meet them."""

import math
from collections.abc import Callable, Sequence
from statistics import geometric_mean
from typing import Any, NamedTuple

from tables import H100_TARGET, gpu_verdict, verdict
from zoo import SPEED_SET

Figures = dict[str, Any]
Finding = tuple[str, str] | None
"""What was measured, and the verdict."""

MB = 1e6
_START_SECONDS = 0.7
_COMPILE_SECONDS = 5
_LARGE = ("selfie_segmentation", "resnet18", "minilm_l6")
# Words such as "independent" need a number to be judged by.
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
    return "" if models.keys() == set(SPEED_SET) else f" on {', '.join(models)} alone"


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


def _ahead(section: str, top: str, bottom: str, models: Sequence[str]) -> Callable[..., Finding]:
    def find(figures: Figures) -> Finding:
        found = ratios(figures, section, top, bottom)
        if not (judged := [name for name in models if name in found]):
            return None
        behind = [name for name in judged if found[name] >= 1]
        measured = f"ahead on {len(judged) - len(behind)} of {len(judged)}"
        measured += f"; behind on {', '.join(behind)}" if behind else ""
        return measured, verdict(not behind) + _scope(found)

    return find


def _one_record(figures: Figures) -> Finding:
    if not (models := having(figures, "one-record")):
        return None
    more = [model["one-record"]["warm"] - model["one-record"]["import"] for model in models.values()]
    return f"{min(more):+.2f} to {max(more):+.2f} s", verdict(max(more) <= _START_SECONDS) + _scope(models)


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


def _operators(figures: Figures) -> Finding:
    if not (found := figures.get("compile")):
        return None
    return f"{found['seconds']:.1f} s", verdict(found["seconds"] <= _COMPILE_SECONDS)


def _weights(figures: Figures) -> Finding:
    if not (found := figures.get("compile-weights")):
        return None
    points = list(zip(found["weight_bytes"], found["seconds"], strict=True))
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


def _at_most(
    limit: float, of: str, section: str, top: str, bottom: str
) -> tuple[str, Callable[..., Finding]]:
    return f"at most {limit:g}x {of}", _mean(section, top, bottom, high=limit)


_COMMAND = "Whole `jaxrt calibrate`, 1,000 records, two cores"
_MEMORY = "Records in memory, one core"
_TARGETS = [
    (f"{_COMMAND}, warm", *_at_most(1.15, "the script", "command", "warm", "script")),
    (f"{_COMMAND}, warm", f"ahead on {', '.join(_LARGE)}", _ahead("command", "warm", "script", _LARGE)),
    (f"{_COMMAND}, cold", *_at_most(1.7, "the script", "command", "cold", "script")),
    ("Whole command on one record, warm", f"`import jax` plus {_START_SECONDS} s on each model", _one_record),
    (_MEMORY, *_at_most(1, "LiteRT inference", "in-memory", "jaxrt", "litert")),
    (
        _MEMORY,
        "ahead of LiteRT calibration on every model",
        _ahead("in-memory", "jaxrt", "litert_calibration", SPEED_SET),
    ),
    ("Two cores against one", "at least 1.75x", _mean("cores", "one", "two", low=1.75)),
    ("`model(x)`, float", *_at_most(1, "calibration", "run", "call", "minmax")),
    ("`jaxrt run`, float, after start-up", *_at_most(1, "calibration", "run", "run", "minmax_files")),
    ("The same, uint8", *_at_most(2, "the float model", "integers", "uint8", "float32")),
    ("The same, int16", *_at_most(2, "the float model", "integers", "int16", "float32")),
    ("`compare`, float against uint8", *_at_most(3.5, "calibration", "compare", "jaxrt", "minmax")),
    # 0.6 of the 8.15x of jaxrt 0.1.0. Its own forward pass would be a yardstick that moves.
    (
        "A gradient by all weights and inputs",
        *_at_most(4.9, "LiteRT inference", "gradients", "gradient", "litert"),
    ),
    ("Compiling 3,000 operators of repeated blocks", f"at most {_COMPILE_SECONDS} s", _operators),
]
_FURTHER_TARGETS = [
    ("HDF5 in to HDF5 out, one core", *_at_most(2, "LiteRT inference", "hdf5", "jaxrt", "litert")),
    ("A histogram method", *_at_most(3, "min/max calibration", "histograms", "jaxrt", "minmax")),
    ("Export", "at most 5 us per range", _export),
    ("Loading our own file of 10,000 runs", "under a second", _loading),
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
]


def judge(figures: Figures) -> list[Row]:
    """The further targets are listed only if they were measured."""
    rows = []
    for what, target, find in _TARGETS + [further for further in _FURTHER_TARGETS if further[-1](figures)]:
        measured, outcome = find(figures) or ("not measured", "")
        rows.append(Row(what, target, measured, "not judged" if outcome and figures["quick"] else outcome))
    return rows
