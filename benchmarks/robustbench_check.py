"""Checks every loadable `robustbench:` entry against RobustBench's own code, with random weights and no download.

    python benchmarks/robustbench_check.py [CHECKOUT] [--only REGEX]
    python benchmarks/robustbench_check.py [CHECKOUT] --time Wong2020Fast,Wang2023Better_WRN-70-16

CHECKOUT is a copy of RobustBench's repository; without it, the installed package is used. Its model zoo also imports
geotorch and torchdiffeq. For each entry, a checkpoint with the keys of RobustBench's own class is written where
RobustBench would keep it. Both libraries then load that file, and must give the same logits and the same pixels.
"""

import argparse
import os
import re
import statistics
import sys
import tempfile
import time
import warnings
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import gdown
import numpy as np
import timm
import torch
import torchvision
from PIL import Image
from sklearn.datasets import load_sample_images
from tabulate import tabulate
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from robench import InputError
from robench.data.published import GOOGLE_DRIVE, PublishedEntry, published_entries
from robench.data.transform import MAX_ROUNDING_LEVELS, ImageTransform
from robench.models.hubs import load_published
from robench.models.robustbench.entries import choose_entry
from robench.models.robustbench.files import FOLDER_VARIABLE, file_names

TOLERANCE = 1e-4
"""Of the difference between the two images' logits, so that a network that ignores its input cannot pass."""
NORMALISATION = re.compile(r"(^|\.)(mu|sigma|mean|std)$")
CONSTANT = re.compile(r"attn_mask$")


class Reference:
    """RobustBench, reading from `folder`."""

    def __init__(self, checkout: Path | None, folder: Path) -> None:
        # Its __init__ imports the attacks and the leaderboard, whose dependencies are not needed here.
        package = sys.modules["robustbench"] = _package(checkout)
        sys.modules.setdefault("pkg_resources", ModuleType("pkg_resources"))
        self.utils, self.data = (import_module(f"{package.__name__}.{name}") for name in ("utils", "data"))
        self.folder = folder
        os.environ[FOLDER_VARIABLE] = os.environ["TORCH_HOME"] = os.environ["ROBENCH_HOME"] = str(folder)
        gdown.download = torch.hub.download_url_to_file = _no_download

    def key(self, entry: PublishedEntry) -> tuple[Any, Any]:
        return self.utils.BenchmarkDataset(entry.dataset), self.utils.ThreatModel(entry.threat_model)

    def load(self, entry: PublishedEntry) -> nn.Module:
        return self.utils.load_model(entry.name, self.folder, entry.dataset, entry.threat_model)

    def members(self, entry: PublishedEntry) -> list[tuple[nn.Module, str, Path]]:
        """The network that each checkpoint is for, its address, and where RobustBench keeps it."""
        dataset, threat = self.key(entry)
        name = f"{entry.name}_{entry.dataset}_{entry.threat_model}".lower().replace("-", "_")
        if timm.is_model(name):
            network, url = timm.create_model(name), timm.get_pretrained_cfg(name).url
        elif ids := (listed := self.utils.all_models[dataset][threat][entry.name])["gdrive_id"]:
            network = listed["model"]()
            parts = zip(network.models, ids, strict=True) if isinstance(ids, list) else [(network, ids)]
            paths = (self.folder / file for file in file_names(entry))
            return [(part, GOOGLE_DRIVE + id_, path) for (part, id_), path in zip(parts, paths, strict=True)]
        else:
            network, url = torchvision.models.resnet50(), torchvision.models.ResNet50_Weights.IMAGENET1K_V1.url
        return [(network, url, Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2]))]


def _package(checkout: Path | None) -> ModuleType:
    package, installed = ModuleType("robustbench"), find_spec("robustbench")
    if not ((checkout / "robustbench").is_dir() if checkout else installed):
        sys.exit("give the path of a RobustBench checkout, or install the package")
    package.__path__ = [str(checkout / "robustbench")] if checkout else list(installed.submodule_search_locations)
    return package


def _no_download(*arguments: Any, **options: Any) -> None:
    raise RuntimeError(f"a download was attempted: {arguments or options}")


class NoRandomInit(TorchFunctionMode):
    """Saves time. Every tensor is then overwritten from the checkpoint."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").endswith(("normal_", "uniform_")):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})


def randomised(key: str, tensor: Tensor) -> Tensor:
    """At a scale that neither dies out nor overflows in a hundred layers."""
    if not tensor.is_floating_point() or CONSTANT.search(key):
        return tensor
    if NORMALISATION.search(key) or key.endswith(("threshold", "activation.beta")):
        return torch.empty_like(tensor).uniform_(0.2, 0.5)
    if tensor.ndim > 1:
        return torch.empty_like(tensor).uniform_(-1, 1).mul_((3 / tensor[0].numel()) ** 0.5)
    positive = key.endswith(("weight", "running_var", "alpha"))
    return torch.empty_like(tensor).uniform_(*((0.7, 1.3) if positive else (-0.3, 0.3)))


def as_published(entry: PublishedEntry, state: dict[str, Tensor]) -> Any:
    """With the wrappers and the extra keys that RobustBench's `load_model` allows for."""
    state = {key.removeprefix("model."): value for key, value in state.items()}
    if not entry.weights[0].startswith(GOOGLE_DRIVE):
        return state
    if entry.network.startswith("swin"):  # timm's layout at the time
        older = {f"layers.{n + 1}.down": f"layers.{n}.down" for n in range(3)} | {"head.fc.": "head."}
        state = {re.sub("|".join(older), lambda part: older[part[0]], key): value for key, value in state.items()}
        state["layers.0.blocks.0.attn.relative_position_index"] = torch.zeros(49, 49, dtype=torch.long)
    if entry.name.startswith("Andriushchenko"):
        state["model_preact_hl1.1.weight"] = state["conv1.weight"]
    if entry.name.startswith("Diffenderfer2021Winning_Binary"):
        state["conv1.scores"] = state["conv1.weight"]
    if entry.name.startswith(("Andriushchenko", "Kireev")):
        return {"best": {key: -value for key, value in state.items()}, "last": state}
    prefix = "module.model." if entry.name == "Chen2020Efficient" else "module."
    return {"epoch": 100, "state_dict": {prefix + key: value for key, value in state.items()}}


def written(reference: Reference, entry: PublishedEntry) -> tuple[nn.Module, list[Path]]:
    """RobustBench's model, loaded from random checkpoints, and their paths."""
    with NoRandomInit():
        members = reference.members(entry)
    assert entry.weights == tuple(url for _, url, _ in members), "the addresses of the weights differ"
    states = [{key: randomised(key, value) for key, value in one.state_dict().items()} for one, _, _ in members]

    def loaded(keep_normalisation: bool) -> nn.Module:
        for state, (_, _, path) in zip(states, members, strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            kept = {key: value for key, value in state.items() if keep_normalisation or not NORMALISATION.search(key)}
            torch.save(as_published(entry, kept), path)
        with NoRandomInit():
            return reference.load(entry)

    # A published file lacks the normalisation exactly where RobustBench lets it.
    try:
        model = loaded(keep_normalisation=False)
    except RuntimeError:
        model = loaded(keep_normalisation=True)
    return model, [path for _, _, path in members]


def pixel_error(reference: Reference, entry: PublishedEntry, transform: ImageTransform) -> int:
    """In levels of 255, on photographs that are wide, tall, and smaller than the crop."""
    theirs = reference.data.get_preprocessing(*reference.key(entry), entry.name, None)
    wide, other = load_sample_images().images
    errors = []
    for image in (wide[:375, :500], other.transpose(1, 0, 2)[:501, :333], other[100:250, 200:403]):
        expected = (theirs(Image.fromarray(image)) * 255).round().permute(1, 2, 0).numpy()
        errors.append(np.abs(transform.apply(image[None])[0] - expected).max())
    return int(max(errors))


def check(reference: Reference, entry: PublishedEntry) -> tuple[float, int]:
    torch.manual_seed(0)
    model, paths = written(reference, entry)
    try:
        classifier, transform = load_published(entry.spec, None)  # which refuses a missing or an unexpected key
    finally:
        for path in paths:
            path.unlink()
    images = torch.rand(2, 3, *transform.size) * torch.tensor([1, 0.4]).view(2, 1, 1, 1)
    if "sparse" in entry.network:  # these jump at their thresholds, which would magnify rounding
        model, classifier, images = model.double(), classifier.double(), images.double()
    with torch.no_grad():
        theirs, ours = model(images), classifier.eval()(images)
    error = float((ours - theirs).abs().max() / (theirs[0] - theirs[1]).abs().max())
    levels = pixel_error(reference, entry, transform) if entry.dataset == "imagenet" else 0
    assert error < TOLERANCE, f"the logits differ by {error:.1e}"
    assert levels <= MAX_ROUNDING_LEVELS, f"the pixels differ by {levels} levels"
    return error, levels


def check_all(reference: Reference, only: str) -> bool:
    entries = [entry for entry in published_entries() if entry.loadable and re.search(only, entry.spec)]
    passed = []
    for entry in entries:
        try:
            passed.append(check(reference, entry))
            print(f"ok      {entry.spec}: logits {passed[-1][0]:.0e}, pixels {passed[-1][1]}", flush=True)
        except (AssertionError, InputError, RuntimeError) as error:
            print(f"FAILED  {entry.spec}: {error}", flush=True)
    print(f"{len(passed)} of {len(entries)} entries agree with RobustBench. It has {len(published_entries())} in all.")
    if passed:
        print("Largest differences: logits {:.0e}, pixels {} of 255.".format(*map(max, zip(*passed, strict=True))))
    return len(passed) == len(entries)


def time_loading(reference: Reference, names: list[str], repeats: int) -> None:
    """Medians, in a process that has imported both libraries, of a file in the page cache."""
    rows = []
    for entry in map(choose_entry, names):
        paths = written(reference, entry)[1]
        loaders = (lambda one=entry: reference.load(one)), (lambda one=entry: load_published(one.spec, None))
        runs = [[_seconds(load) for load in loaders] for _ in range(repeats)]
        theirs, ours = map(statistics.median, zip(*runs, strict=True))
        rows.append([entry.spec, sum(path.stat().st_size for path in paths) // 10**6, theirs, ours, theirs / ours])
    print(tabulate(rows, ["Entry", "MB", "RobustBench (s)", "robench (s)", "Ratio"], floatfmt=".3f"))


def _seconds(load: Any) -> float:
    start = time.perf_counter()
    model = load()  # held, so that freeing it is not timed  # noqa: F841
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", nargs="?", type=Path)
    parser.add_argument("--only", default="", help="check the entries whose spec matches this regular expression")
    parser.add_argument("--time", help="time the loading of these entries instead")
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        reference = Reference(arguments.checkout, Path(folder))
        if arguments.time:
            time_loading(reference, arguments.time.split(","), arguments.repeats)
        elif not check_all(reference, arguments.only):
            sys.exit(1)


if __name__ == "__main__":
    main()
