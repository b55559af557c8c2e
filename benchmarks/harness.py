"""Timing and reporting, shared by every benchmark."""

import operator
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
CLICKLEAF = (sys.executable, "-m", "clickleaf")
PEERS_PYTHON = os.environ.get("PEERS_PYTHON", HERE.parent / ".peers/others/bin/python")
OLDER_PYTHON = os.environ.get("OLDER_PYTHON", HERE.parent / ".peers/older/bin/python")
_COMPARISONS = {">=": operator.ge, "<=": operator.le, "<": operator.lt, ">": operator.gt}
misses: list[str] = []


def data_folder() -> Path:
    if "CLICKLEAF_DATA" not in os.environ:
        sys.exit("Set CLICKLEAF_DATA to the folder of public logs that docs/benchmarks.md describes.")
    return Path(os.environ["CLICKLEAF_DATA"])


def scratch() -> Path:
    """Generated inputs are kept between runs, as some take minutes to write."""
    folder = Path(os.environ.get("CLICKLEAF_SCRATCH") or Path(tempfile.gettempdir(), "clickleaf-benchmarks"))
    folder.mkdir(exist_ok=True)
    return folder


def fastest(action: Callable[[], object], seconds: float = 1.0) -> float:
    """The best time of as many calls as fit in `seconds`, after one to warm up."""
    action()
    best, deadline = float("inf"), time.perf_counter() + seconds
    while True:
        start = time.perf_counter()
        action()
        best = min(best, time.perf_counter() - start)
        if time.perf_counter() > deadline:
            return best


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    gigabytes: float
    output: str

    def report_idle_core(self, what: str) -> None:
        """Of a run on two threads."""
        report(f"{what}: time on one thread alone, %", 100 * (2 - self.cpu_seconds / self.seconds), "< 10")


def run(*command: object, repeats: int = 1) -> Run:
    """A whole process: the best wall time of `repeats`, and its peak memory."""
    runs = []
    for _ in range(repeats):
        with tempfile.NamedTemporaryFile("r") as usage:
            # A child's peak memory starts at its parent's, so a small process stands between.
            measured = [sys.executable, "-S", str(HERE / "measure.py"), usage.name, *map(str, command)]
            done = subprocess.run(measured, capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"{command} failed:\n{done.stderr}")
            seconds, cpu_seconds, kilobytes = map(float, usage.read().split())
        runs.append(Run(seconds, cpu_seconds, kilobytes / 2**20, done.stdout))
    return min(runs, key=lambda finished: finished.seconds)


def peer(name: str, *arguments: object) -> Sequence[object]:
    return (PEERS_PYTHON, HERE / "peers" / f"{name}.py", *arguments)


def _meets(value: float, target: str) -> bool:
    sign, bound = target.split()
    return _COMPARISONS[sign](value, float(bound))


def report(what: str, value: float, target: str = "", detail: str = "", holding: str = "") -> None:
    """`target` reads like ">= 2.5". A target that is known to be missed fails the run only past `holding`."""
    verdict = ""
    if target:
        verdict = f"{target} {'met' if _meets(value, target) else 'MISSED'}"
        if not _meets(value, holding or target):
            misses.append(what)
    print(f"{what:<66} {value:>9.4g}  {verdict:<17} {detail}", flush=True)


def ratio(what: str, theirs: float, ours: float, target: str = "", unit: str = "s") -> None:
    report(what, theirs / ours, target, f"{ours:.3g} {unit} against {theirs:.3g} {unit}")


def main(*parts: Callable[[], None]) -> None:
    """Run the parts named on the command line, or all. Exits 1 if a target is missed."""
    for part in parts:
        if len(sys.argv) == 1 or part.__name__ in sys.argv[1:]:
            part()
    sys.exit(bool(misses))
