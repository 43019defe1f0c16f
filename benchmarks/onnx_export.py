"""Attacks a model and its ONNX export on a CPU. Exporting needs onnxscript."""

import argparse
import time
from pathlib import Path

import torch

import robench
from robench.loading.model_and_data import load_model_and_data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the export, which is made unless it exists")
    for option in ("--model", "--dataset", "--eps"):
        parser.add_argument(option, required=True)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--attack", default="sieve")
    parser.add_argument("--fixed-batch", action="store_true", help="export for a batch size of 1")
    given = parser.parse_args()

    options = {"device": "cpu", "allow_low_accuracy": True}
    loaded = load_model_and_data(given.model, dataset=given.dataset, samples=given.samples, **options)
    # The file knows neither the model's crop nor its class names, so both forms get the images as arrays.
    x, y = loaded.images.read(slice(None)), loaded.images.labels
    if not given.file.exists():
        example, shapes = (x[:1], None) if given.fixed_batch else (x[:2], ({0: "batch"},))
        torch.onnx.export(loaded.classifier.eval(), (example,), given.file, dynamic_shapes=shapes, verbose=False)
    for form, model in (("PyTorch", loaded.classifier), ("ONNX", given.file)):
        started = time.process_time()
        (row,) = robench.attack(model, dataset=(x, y), eps=given.eps, attack=given.attack, store=False, **options)
        print(
            f"{form}: {row.clean_correct} correct, {row.robust_correct} robust ({row.robust_bits}), "
            f"{row.forward_passes}+{row.backward_passes} passes, {time.process_time() - started:.1f} s of CPU, "
            f"{row.verdict} {row.finding_codes}",
            flush=True,
        )


if __name__ == "__main__":
    main()
