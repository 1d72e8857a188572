"""Fuzz one format with atheris (pip install atheris), or repeat one case of the mutation test.

python tests/fuzz/run.py FORMAT [--minutes 10] [--folder FOLDER]
python tests/fuzz/run.py FORMAT --case NUMBER_OR_FILE
"""

import argparse
import os
import random
import sys
import tempfile
import traceback
from contextlib import nullcontext
from pathlib import Path

_CASE_SECONDS = 25  # On the clock, and instrumented code is several times slower.
_FRESH_SHARE = 0.3


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("format")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--folder", type=Path, help="keeps the corpus and the findings; by default a new one")
    parser.add_argument("--case", help="a case's number in the mutation test, or a finding's file")
    parser.add_argument("--keep-going", action="store_true", help="report each kind of exception, and go on")
    arguments = parser.parse_args()
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    os.environ.update(JAXRT_CACHE="off", JAX_PLATFORMS="cpu")
    folder = (arguments.folder or Path(tempfile.mkdtemp(prefix="jaxrt-fuzz-"))).resolve()
    (files := folder / "files").mkdir(parents=True, exist_ok=True)
    if arguments.case is None:
        import atheris

    with atheris.instrument_imports(include=["jaxrt"]) if arguments.case is None else nullcontext():
        from fuzz.cases import formats, make_case, outcome
        from fuzz.watchdog import MEMORY_BYTES, cap_memory

        if (format := formats().get(arguments.format)) is None:
            parser.error(f"choose a format from {', '.join(formats())}")
        seeds = format.seeds(files)
        for seed in seeds:  # Reading imports more of jaxrt.
            outcome(format, seed, files)
    cap_memory()
    if (case := arguments.case) is not None:
        content = make_case(format, seeds, int(case)) if case.isdigit() else Path(case).read_bytes()
        print(files / f"case{format.suffix}", flush=True)
        print(outcome(format, content, files))
        return

    def mutate(content, most_bytes, seed):
        if random.Random(seed).random() < _FRESH_SHARE:
            return make_case(format, seeds, seed)[:most_bytes]
        return atheris.Mutate(content, most_bytes)

    seen = set()

    def check(content):
        try:
            outcome(format, content, files)
        except Exception as error:
            if not arguments.keep_going:
                raise
            kind = type(error), *((f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__))
            if kind not in seen:
                seen.add(kind)
                (finding := folder / f"finding-{len(seen)}").write_bytes(content)
                print(finding, traceback.format_exc(-4), sep="\n", flush=True)

    (corpus := folder / "corpus").mkdir(exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    os.chdir(files)
    flags = {
        "max_total_time": round(60 * arguments.minutes),
        "timeout": _CASE_SECONDS,
        "rss_limit_mb": MEMORY_BYTES >> 20,
        "max_len": 2 * max(map(len, seeds)) + 4096,
        "artifact_prefix": f"{folder}/",
        "print_final_stats": 1,
    }
    words = [sys.argv[0], str(corpus), *(f"-{name}={value}" for name, value in flags.items())]
    atheris.Setup(words, check, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
