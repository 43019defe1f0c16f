"""Exports a model to ONNX, and attacks both forms on a CPU: `onnx_export.py MODEL DATASET EPS SAMPLES`."""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from tabulate import tabulate

import robench
from robench.loading.model_and_data import load_model_and_data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "dataset", "eps"):
        parser.add_argument(name)
    parser.add_argument("samples", type=int)
    parser.add_argument("--fixed-batch", action="store_true", help="export for a batch size of 1")
    given = parser.parse_args()

    loaded = load_model_and_data(given.model, dataset=given.dataset, samples=given.samples, device="cpu")
    # The file knows neither the model's crop nor its class names, so both forms get the images as arrays.
    x, y = loaded.images.read(slice(None)), loaded.images.labels
    example, shapes = (x[:1], None) if given.fixed_batch else (x[:2], ({0: "batch"},))
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.onnx")
        torch.onnx.export(loaded.classifier.eval(), (example,), file, dynamic_shapes=shapes, verbose=False)
        for form, model in (("PyTorch", loaded.classifier), ("ONNX", file)):
            started = time.process_time()
            (row,) = robench.attack(model, dataset=(x, y), eps=given.eps, device="cpu", store=False)
            counts = row.clean_correct, row.robust_correct, row.forward_passes, row.backward_passes
            rows.append([form, *counts, row.verdict, time.process_time() - started, " ".join(row.finding_codes)])
    headers = ["Form", "Correct", "Robust", "Forward", "Backward", "Verdict", "CPU s", "Findings"]
    print(tabulate(rows, headers, floatfmt=".1f"))


if __name__ == "__main__":
    main()
