"""Times each command and its API call against the same job done with other packages (peers), as whole processes.

    python benchmarks/compare.py                        every case in cases.py
    python benchmarks/compare.py pgd train-large        some of them
    python benchmarks/compare.py sieve --model nets.py:build --dataset cifar10 --eps 8/255 --samples 1000

Options such as --model override the case's settings. Foolbox and adv-lib are skipped unless they are installed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from cases import CASES, Case
from tabulate import tabulate

from robench.files import home

COMMANDS = {"transfer_matrix": "transfer-matrix", "add_model": "models add", "list_models": "models list"}
OPTIONAL = {"foolbox": "foolbox", "adv-lib": "adv_lib"}
COPIES = ("cifar100", "imagenette")
REPLACEABLE = dict.fromkeys(("model", "dataset", "eps", "norm", "arch", "recipe", "device"), str) | {"samples": int}
USUAL_HOME = home().absolute()
"""Used only to find registered models. Anything that a case writes goes to a temporary folder."""
SEPARATE = "one at a time"
"""Not another package, but robench itself with a separate run for each ε of a curve."""


@dataclass
class Timing:
    seconds: float
    megabytes: float
    report: dict[str, Any]

    def __str__(self) -> str:
        report, parts = self.report, [f"{self.seconds:.2f} s", f"{self.megabytes:.0f} MB"]
        if "outcome" in report:
            parts.append(f"outcome {[round(value, 3) for value in report['outcome']]} {report.get('verdict', '')}")
        if "passes" in report:
            forward, backward = (count / len(report["robust"]) for count in report["passes"])
            parts.append(f"attack {report['attack_seconds']:.2f} s, {forward:.0f} + {backward:.0f} passes per image")
            parts.append(f"median distance {report['median_distance'] or 0:.4f}")
        return ", ".join(part.strip() for part in parts)


def timed(arguments: list[str], has_report: bool) -> Timing:
    """A child process inherits its parent's peak memory, so this process never imports torch."""
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
        started = time.perf_counter()
        child = subprocess.Popen([sys.executable, *arguments], stdout=out, stderr=errors)
        _, status, usage = os.wait4(child.pid, 0)
        seconds, child.returncode = time.perf_counter() - started, os.waitstatus_to_exitcode(status)
        out.seek(0)
        errors.seek(0)
        if child.returncode:
            sys.exit(f"{' '.join(arguments)} failed:\n{errors.read().decode()}")
        report = json.loads(out.readlines()[-1]) if has_report else {}
    return Timing(seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), report)


def robench_arguments(function: str, options: dict[str, Any]) -> dict[str, Any]:
    if function == "run":
        return {key: options[key] for key in ("suite", "device") if key in options}
    if function == "train":  # use the same settings as the plain training loop
        return options | {"adapt": "false"}
    return {"models" if (function, key) == ("transfer_matrix", "model") else key: one for key, one in options.items()}


def command_line(function: str, arguments: dict[str, Any]) -> list[str]:
    words, positional = COMMANDS.get(function, function).split(), {"run": "suite", "add_model": "name"}.get(function)
    for key, value in arguments.items():
        if key == "adapt":
            key, value = "set", f"adapt={value}"
        words += [f"--{key.rstrip('_').replace('_', '-')}"] * (key != positional) + [str(value)] * (value is not True)
    return words


def prepared(case: Case, scratch: Path) -> dict[str, Any]:
    from inputs import prepare

    return prepare(case, scratch)


def measure(case: Case, sides: list[str], repeats: int) -> dict[str, Timing]:
    """The fastest of `repeats` runs for each side (the command, the API or a peer). The runs are interleaved."""
    best: dict[str, Timing] = {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ROBENCH_HOME"] = scratch
        if ":" not in case.options.get("model", ":") and case.function != "add_model":
            for shelf in filter(Path.exists, (USUAL_HOME / "models", USUAL_HOME / "zoo")):
                Path(scratch, shelf.name).symlink_to(shelf)
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            options = process.submit(prepared, case, Path(scratch)).result()
        arguments, script = robench_arguments(case.function, options), str(Path(__file__).with_name("side.py"))
        for side in sides * repeats:
            if side == "command":
                timing = timed(["-m", "robench", *command_line(case.function, arguments)], has_report=False)
            else:
                given = json.dumps(arguments if side in ("API", SEPARATE) else options)
                timing = timed([script, side, case.function, given], has_report=True)
            best[side] = min(best.get(side, timing), timing, key=lambda one: one.seconds)
    return best


def summary(name: str, timings: dict[str, Timing]) -> dict[str, Any]:
    """Prints the details, and returns a row of the table."""
    for side, timing in timings.items():
        print(f"{name}, {side}: {timing}", flush=True)
    ours = {side: timings.pop(side) for side in ("command", "API") if side in timings}
    row: dict[str, Any] = {"Case": name} | {f"{side} s": f"{one.seconds:.2f}" for side, one in ours.items()}
    api = ours["API"].report if "API" in ours else {}
    if separate := timings.pop(SEPARATE, None):
        share = api.get("attack_seconds", 0) / separate.report["attack_seconds"]
        print(f"{name}: the curve's attack takes {share:.0%} of the time of separate runs")
    memory = f"{max((one.megabytes for one in ours.values()), default=0):.0f}"
    if timings:
        side, peer = min(timings.items(), key=lambda item: item[1].seconds)
        ratios = ", ".join(f"{peer.seconds / one.seconds:.1f}x" for one in ours.values())
        row |= {"Fastest peer": side, "Peer s": f"{peer.seconds:.2f}", "Ratio": ratios}
        memory += f", {peer.megabytes:.0f}"
        if "robust" in api:
            pairs = list(zip(api["robust"], peer.report["robust"], strict=True))
            print(
                f"{name}: only robench broke {pairs.count((False, True))}, only {side} {pairs.count((True, False))}; "
                f"the attack alone is {peer.report['attack_seconds'] / api['attack_seconds']:.1f}x faster"
            )
    in_model = f"{api['in_model'] / ours['API'].seconds:.0%}" if api.get("in_model") else ""
    return row | {"Peak MB": memory, "In the model": in_model}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE")
    parser.add_argument("--sides", help="what to time, with commas: command, API or a peer (default: all)")
    parser.add_argument("--repeats", type=int, default=1)
    for name in COPIES:
        parser.add_argument(f"--{name}", default=name, metavar="PATH", help="a local copy of the named data set")
    for name, kind in REPLACEABLE.items():
        parser.add_argument(f"--{name}", type=kind)
    given, rows = vars(parser.parse_args()), []
    if unknown := set(given["cases"]) - CASES.keys():
        parser.error(f"no case {', '.join(unknown)}: choose from {', '.join(CASES)}")
    # Time with cached bytecode, as an installed package would have.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for name in given["cases"] or CASES:
        case = CASES[name]
        options = case.options | {key: given[key] for key in REPLACEABLE if given[key] is not None}
        if options["dataset"] in COPIES:
            options["dataset"] = given[options["dataset"]]
        peers = [peer for peer in case.peers if peer not in OPTIONAL or find_spec(OPTIONAL[peer])]
        sides = given["sides"].split(",") if given["sides"] else ["command", "API", *peers]
        rows.append(summary(name, measure(replace(case, options=options), sides, given["repeats"])))
    print(tabulate(rows, "keys", "github", disable_numparse=True))


if __name__ == "__main__":
    main()
