"""Options that several commands share. One option has one name and one meaning everywhere."""

from pathlib import Path
from typing import Annotated, Any

import typer


def option(name: str, text: str, metavar: str | None = None, *aliases: str) -> Any:
    return typer.Option(name, *aliases, help=text, metavar=metavar)


Models = Annotated[
    list[str],
    option(
        "--model",
        "Registered name, file.py:factory, package.module:factory, timm:NAME, hf:REPO, torchvision:NAME, "
        "or a TorchScript or torch.export file; several with commas.",
        "MODEL",
        "--models",
    ),
]
Weights = Annotated[Path | None, option("--weights", "Checkpoint to load into the model.", "FILE")]
Mean = Annotated[str | None, option("--mean", "Mean that the model expects taken off its input.", "R,G,B")]
Std = Annotated[str | None, option("--std", "Deviation that the model expects its input divided by.", "R,G,B")]

Dataset = Annotated[str | None, option("--dataset", "Name or path. Default: the model's own.", "NAME|PATH")]
DataRoot = Annotated[Path | None, option("--data-root", "Where named sets live. Default: $ROBENCH_DATA.", "DIR")]
Labels = Annotated[Path | None, option("--labels", "Labels for a .npy file of images.", "FILE")]
Samples = Annotated[int | None, option("--samples", "How many images. Default: all.", "N")]

Eps = Annotated[list[str], option("--eps", "Radius, as 0.03 or 8/255; several with commas.", "EPS")]
Norm = Annotated[str, option("--norm", "linf, l2, dct, or l1 with autoattack.", "NORM")]
Steps = Annotated[int | None, option("--steps", "Steps of an iterative attack.", "N")]
StepSize = Annotated[str | None, option("--step-size", "Length of one step. Default: eps/4.", "SIZE")]

Format = Annotated[str | None, option("--format", "table, json, csv, markdown, latex or html.", "FORMAT")]
Output = Annotated[Path | None, option("--output", "Write the result here; its suffix sets the format.", "FILE")]
Plot = Annotated[Path | None, option("--plot", "Draw the result as PNG, SVG or PDF.", "FILE")]

AllowSuspect = Annotated[bool, option("--allow-suspect", "Let a suspect figure pass a gate.")]
Replace = Annotated[bool, option("--replace", "Replace an entry that is already registered under this name.")]

Device = Annotated[str | None, option("--device", "cpu, cuda, cuda:N or mps. Default: the best present.", "DEVICE")]
Devices = Annotated[
    str | None, option("--device", "cpu, cuda, cuda:N or mps; several with commas. Default: every GPU.", "DEVICE")
]
Ray = Annotated[str | None, option("--ray", "Share the work out on Ray: HOST:PORT, auto, or local.", "ADDRESS")]
BatchSize = Annotated[int | None, option("--batch-size", "Images in one pass through the model.", "N")]
Seed = Annotated[int, option("--seed", "The same seed and settings repeat a run.", "N")]
