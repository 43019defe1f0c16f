"""One model on one set of images under one config: checked first, and run later, in chunks."""

import math
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version

import torch
from torch import Tensor

from robench import __version__
from robench.attacks.base import Attack
from robench.attacks.criterion import Criterion
from robench.attacks.findings import Finding
from robench.errors import InputError
from robench.evaluation.config import EvalConfig
from robench.evaluation.judge import SAMPLES
from robench.execution.executor import Executor
from robench.execution.resume import ResumeCache
from robench.execution.runner import LocalRunner, ModelSetup, Runner, chunk_size
from robench.loading.model_and_data import ModelAndData
from robench.models.checksum import source_checksum
from robench.models.classifier import Access
from robench.runtime.seeding import derive_seed


class EvalTask:
    """Making one refuses what cannot be done to this model, so that a command fails before it attacks any."""

    def __init__(self, loaded: ModelAndData, config: EvalConfig) -> None:
        config.threats[0].check(loaded.images.shape)
        for attack in config.attacks:
            if attack.needs > loaded.access and "surrogate" not in loaded.origin:
                needs, offers = attack.needs.name.lower(), loaded.access.name.lower()
                raise InputError(
                    f"{attack.name} needs {needs}, and {loaded.name} offers only {offers}: see --access, or --surrogate"
                )
            if loaded.reject_class is not None and not attack.knows_reject_class:
                raise InputError(f"{attack.name} would stop at the reject class and overstate robustness: use sieve")
        if config.budget and config.budget.access == Access.LABELS and loaded.reject_class is not None:
            raise InputError("--reject-class needs --access scores: labels alone lead no search past the rejections")
        self.loaded, self.config = loaded, config
        self.queries = _attack_queries(loaded, config)
        """How many the attack itself may spend on each image, if there is a budget."""
        self.criterion = _criterion(loaded, config.target, config.seed)

    @contextmanager
    def started(
        self, executor: Executor, *, ensemble: Sequence[ModelAndData] = (), attacks: bool = True, saves: bool = False
    ) -> Iterator["Run"]:
        """`ensemble` are attacked together with it. Without `attacks` it will mostly be scored, so it is not sped up.

        With `saves`, the examples go to a file, whose room on the disk the resume cache must not take.
        """
        models, images, config = [self.loaded, *ensemble], self.loaded.images, self.config
        setup = ModelSetup.of(images, config.batch_size, config.threats if attacks else ())
        with executor.runner(models, setup) as runner:
            environment = _environment(executor.device)
            identity = [
                [(one.checksum, one.source_checksum, source_checksum(one.adaptive)) for one in models],
                images.fingerprint,
                config.as_arguments(),
                environment | {"device": runner.device_type},
            ]
            # The file is on disk twice for a moment.
            room = 2 * 4 * len(images) * math.prod(images.shape) if saves else 0
            cache = executor.cache(self.loaded.name, identity, room)
            if not isinstance(runner, LocalRunner):
                environment["workers"] = f"up to {runner.workers} on {runner.device_type}"
            yield Run(self, runner, cache, environment)


@dataclass(frozen=True)
class Run:
    """A task whose model is ready to run chunks."""

    task: EvalTask
    runner: Runner
    cache: ResumeCache
    environment: dict[str, str]

    def split(self, attack: Attack | None, rows: Tensor | None = None) -> list[tuple[Tensor, Criterion, int]]:
        """The rows, criterion and seed of each of some random chunks of `rows`, by default of all images.

        Their size never depends on the batch size, and nor do the results. It depends on the number of workers only
        where a GPU's large chunks would be too few to go round.
        """
        images, seed = self.runner.images, self.task.config.seed
        rows = torch.arange(len(images)) if rows is None else rows
        per_worker = max(math.ceil(len(rows) / self.runner.workers), chunk_size(images, "cpu"))
        size = min(chunk_size(images, self.runner.device_type), per_worker)
        if attack and attack.chunk_limit:
            size = min(size, attack.chunk_limit)
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(derive_seed(seed, "chunks")))
        parts = [part.sort().values for part in rows[order].tensor_split(math.ceil(len(rows) / size))]
        return [(part, self.task.criterion.subset(part), derive_seed(seed, index)) for index, part in enumerate(parts)]


def _attack_queries(loaded: ModelAndData, config: EvalConfig) -> int:
    if not config.budget:
        return 0
    assert loaded.diagnostics
    # The judge sees the clean image, an example at each ε, and the one that is rounded to be saved.
    judged = (len(config.threats) + 2) * (SAMPLES if Finding.RANDOM in loaded.diagnostics.findings else 1)
    checks = judged + math.ceil(loaded.check_queries / len(loaded.images))
    # A search of a query or two breaks nothing, and the model would pass any gate.
    if config.budget.queries < 2 * checks:
        raise InputError(
            f"--queries {config.budget.queries} is too small: the checks take {checks} per image, "
            f"and the search needs as many again. Give at least --queries {2 * checks}"
        )
    return config.budget.queries - checks


def _environment(device: torch.device) -> dict[str, str]:
    processor = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    versions = {name: version(name) for name in ("torch", "torchattacks", "pyautoattack")}
    return {"robench": __version__, **versions, "device": str(device), "processor": processor}


def _criterion(loaded: ModelAndData, target: int | str | None, seed: int) -> Criterion:
    labels, reject = loaded.images.labels, loaded.reject_class
    if target is None:
        return Criterion(labels, reject=reject)
    if str(target).strip() == "random":
        # Chosen among the real classes, as if the reject class were not there.
        classes = loaded.class_count - (reject is not None)
        gap = classes if reject is None else reject
        generator = torch.Generator().manual_seed(derive_seed(seed, "targets"))
        offsets = torch.randint(1, classes, labels.shape, generator=generator)
        targets = (labels - (labels > gap).long() + offsets) % classes
        return Criterion(labels, targets + (targets >= gap), reject)
    index = loaded.class_index(target, "--target", ["random"])
    if index == reject:
        raise InputError(f"--target {target} is the reject class, and a rejected example counts as defended")
    return Criterion(labels, torch.full_like(labels, index), reject)
