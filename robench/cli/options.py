"""Options that several commands share. One option has one name and one meaning everywhere."""

from dataclasses import replace
from pathlib import Path

from robench.cli.groups import Option, group

MODEL_FORMS = (
    "A registered name, file.py:factory, package.module:factory, timm:NAME, hf:REPO, torchvision:NAME, "
    "or a TorchScript or torch.export file"
)
ATTACKS = "fgsm, pgd, cw, mi-fgsm, di-fgsm, ti-fgsm, mi-di-ti-fgsm, torchattacks:NAME or file.py:function"


def eps(default: str) -> Option:
    return replace(EPS, help=f"{EPS.help} Default: {default}.")


def attacks(default: str, names: str = ATTACKS) -> Option:
    text = f"{names}; several with commas. Parameters follow a colon, as in pgd:steps=20. Default: {default}."
    return Option("--attack", "ATTACK", text, list[str])


DATASET = Option("--dataset", "NAME|PATH", "Data set, by name or path. Default: the model's own.")
DATA_ROOT = Option("--data-root", "DIR", "Folder of the named data sets. Default: $ROBENCH_DATA.", Path)
LABELS = Option("--labels", "FILE", "Labels for a .npy file of images.", Path)
SAMPLES = Option("--samples", "N", "Number of images. Default: all.", int)
IMAGE_SIZE = Option("--image-size", "SIZE", "Resize images to SIDE or HEIGHTxWIDTH. Default: the model's input size.")
EPS = Option("--eps", "EPS", "Perturbation budget, as 0.03 or 8/255; several with commas.", list[str])
NORM = Option("--norm", "NORM", "linf, l2 or dct. Default: linf.")
ALLOW_SUSPECT = Option("--allow-suspect", None, "Let a result pass a gate even if it is marked suspect.", bool)
REPLACE = Option("--replace", None, "Replace a model that is already registered under this name.", bool)
DEVICE = Option("--device", "DEVICE", "cpu, cuda, cuda:N or mps. Default: a GPU if there is one.")
SEED = Option("--seed", "N", "Random seed. The same seed and settings repeat a run.", int)

MODELS = group("Model", Option("--model", "MODEL", f"{MODEL_FORMS}; several with commas.", list[str], "--models"))
WEIGHTS = group(
    "Model",
    Option("--weights", "FILE", "Checkpoint to load into the model.", Path),
    Option("--weights-key", "KEY", "Which state dict to load, if the checkpoint has several."),
    Option("--arch", "ARCH", "Instead of --model: the architecture to load --weights into."),
)
PREPROCESSING = group(
    "Preprocessing",
    Option("--mean", "R,G,B", "Normalisation mean, for pixels in [0, 1]."),
    Option("--std", "R,G,B", "Normalisation standard deviation, on the same scale."),
    Option("--channel-order", "ORDER", "rgb, or bgr if the model, --mean and --std have blue first."),
    Option("--layout", "LAYOUT", "nchw, or nhwc if the model takes channels last."),
    IMAGE_SIZE,
    Option("--crop", "SHARE", "Centre-crop fraction when resizing, as 0.875; none stretches the image instead."),
)
DATA = group(
    "Data",
    DATASET,
    DATA_ROOT,
    LABELS,
    Option("--part", "PART", "Split to use: test, validation, train or all. Default: test."),
    SAMPLES,
    Option("--class-map", "MAP", "Maps classes to the model's outputs: cat=3,dog=5, a file, 1-based or alphabetical."),
    Option("--allow-low-accuracy", None, "Continue even if the clean accuracy suggests a wrong setup.", bool),
)
LOADING = [*WEIGHTS, *PREPROCESSING, *DATA]
STEPS = group(
    "Attack",
    Option("--steps", "N", "Attack steps. Default: 20, but 100 for pgd and cw in `robench attack`.", int),
    Option("--step-size", "SIZE", "Step size, in the units of --eps. Default: eps/4."),
    Option("--random-start/--no-random-start", None, "Start at a random point. Default: pgd and cw do.", bool),
)
OUTPUT = group(
    "Output",
    Option("--format", "FORMAT", "table, json, csv, markdown, latex or html.", keyword="form"),
    Option("--output", "FILE", "Write the result to this file; its suffix sets the format.", Path),
)
OUTPUT_AND_PLOT = OUTPUT + group("Output", Option("--plot", "FILE", "Save a plot as PNG, SVG or PDF.", Path))
WORKERS = group(
    "Execution",
    Option("--device", "DEVICE", "cpu, cuda, cuda:N or mps; several with commas. Default: every GPU."),
    Option("--ray", "ADDRESS", "Distribute the work with Ray: HOST:PORT, auto or local."),
)
EXECUTION = WORKERS + group("Execution", Option("--batch-size", "N", "Images per forward pass.", int), SEED)
