"""What the wide table, the per-image table and the HTML report add to a run, on few images and on many.

    python benchmarks/reports.py [--imagenette FOLDER]

It needs CIFAR-10 in $ROBENCH_DATA. Each output is timed in a process of its own, after the attack, with its imports.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import robench

OUTPUTS = ("table", "wide", "per-image", "report", "leaderboard")


def cases(imagenette):
    cifar = {"model": "small-cnn@cifar10", "attack": "fgsm", "eps": "8/255"}
    yield "100 of CIFAR-10", cifar | {"samples": 100}
    yield "10,000 of CIFAR-10", cifar
    yield "10,000 of CIFAR-10, four ε", cifar | {"eps": "1/255,2/255,4/255,8/255"}
    if imagenette:
        resnet = {"model": "timm:resnet18.a1_in1k", "attack": "fgsm", "eps": "1/255"}
        yield "100 of Imagenette", resnet | {"dataset": imagenette, "samples": 100}


def time_outputs(options, folder):
    """A fork for each, so that none profits from another's imports."""
    rows = robench.attack(**options)
    for output in OUTPUTS:
        if os.fork():
            os.wait()
            continue
        started, file = time.perf_counter(), folder / output
        if output == "per-image":
            from robench.api.per_image import write_per_image

            write_per_image(file, rows, rows)
        elif output == "leaderboard":
            file.write_text(robench.format_results(robench.leaderboard(published=True), "html"), encoding="utf-8")
        else:
            form = "html" if output == "report" else "table"
            file.write_text(robench.format_results(rows, form, wide=output == "wide"), encoding="utf-8")
        print(f"  {output:12}{time.perf_counter() - started:6.2f} s {file.stat().st_size / 1e6:7.2f} MB", flush=True)
        os._exit(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--imagenette")
    parser.add_argument("--case", help=argparse.SUPPRESS)
    given = parser.parse_args()
    for name, options in cases(given.imagenette):
        if given.case is None:
            print(name, flush=True)
            subprocess.run([sys.executable, *sys.argv, "--case", name], check=True)
        elif given.case == name:
            with tempfile.TemporaryDirectory() as folder:
                os.environ["ROBENCH_HOME"] = folder
                time_outputs(options, Path(folder))


if __name__ == "__main__":
    main()
