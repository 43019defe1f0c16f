"""A whole run: trains, validates after each epoch, keeps the best and the last weights, and survives being killed."""

import csv
import io
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from robench import progress
from robench.attacks.criterion import margin
from robench.attacks.descent import cosine_sizes, descend, make_grad_fn
from robench.data.images import ImageSet
from robench.errors import InputError, blaming
from robench.files import home, replacing
from robench.registry.card import Card, dataset_key
from robench.results.statistics import calibration_error
from robench.results.training import Epoch
from robench.runtime.batching import Batcher
from robench.runtime.numerics import true_float32
from robench.runtime.seeding import seeded
from robench.training.distributed import Distributed
from robench.training.methods import autocast
from robench.training.plan import TrainingPlan
from robench.training.recipe import Recipe
from robench.training.trainer import Diverged, Trainer

LOG_FILE, STATE_FILE, STATE_FORMAT = "log.csv", "state.pt", 1
COPIES_ON_DISK = 10
"""Of the weights: the model, its average, two moments and the best, and all that again while it is replaced."""


def run_folder(card: Card) -> Path:
    return home() / "training" / card.name / f"{dataset_key(card.dataset)}-{card.run}"


def read_log(folder: Path) -> list[Epoch]:
    """Empty if the log has been deleted."""
    if not (path := folder / LOG_FILE).exists():
        return []
    with blaming(f"cannot read {path}"), path.open(encoding="utf-8-sig") as file:
        return [Epoch.model_validate(row) for row in csv.DictReader(file)]


class TrainingRun:
    def __init__(self, plan: TrainingPlan, distributed: Distributed, folder: Path) -> None:
        self.plan, self.distributed, self.folder = plan, distributed, folder
        self._state_path = folder / STATE_FILE
        self.trainer = Trainer(plan, distributed)
        self.history: list[Epoch] = []
        self.best_weights = b""
        distributed.from_first(self._require_room)
        if state := distributed.from_first(self._read_state):
            self._resume(state)
            progress.say(f"Resuming after epoch {len(self.history)} of {plan.recipe.epochs}.")

    @property
    def best(self) -> Epoch:
        """By robust accuracy on the validation images, or for standard training by clean. A tie goes to the later."""
        standard = self.plan.recipe.method == "standard"
        return max(self.history, key=lambda e: (0 if standard else e.robust_accuracy, e.clean_accuracy, e.epoch))

    @property
    def catastrophic_overfitting(self) -> int | None:
        return overfitting_began(self.history, self.plan.recipe, pretrained=bool(self.plan.card.base))

    def finish(self, on_epoch: Callable[[Epoch], None] | None = None) -> None:
        with progress.task(f"Training {self.plan.card.name}", self.trainer.steps - self.trainer.step) as advance:
            while len(self.history) < self.plan.recipe.epochs:
                try:
                    self._run_epoch(advance)
                except Diverged as error:
                    raise Diverged(f"{error} in epoch {len(self.history) + 1}: {self._save_good_weights()}") from None
                if on_epoch and self.distributed.first:
                    on_epoch(self.history[-1])

    def _run_epoch(self, advance: progress.Advance) -> None:
        recipe, started, rate = self.plan.recipe, time.perf_counter(), self.trainer.rate
        loss, accuracy = self.trainer.train_epoch(advance)
        measured = self.distributed.from_first(
            lambda: validate(self.trainer.result, self.plan.validation, recipe, self.distributed.device)
        )
        epoch = Epoch(
            epoch=len(self.history) + 1,
            lr=recipe.lr * rate,
            loss=loss,
            train_accuracy=accuracy,
            seconds=time.perf_counter() - started,
            **measured,
        )
        self.history.append(epoch)
        if self.best is epoch:
            self.best_weights = self.trainer.weights()
        if self.distributed.first:
            self._write_state()
            self._write_log()
        progress.say(
            f"Epoch {epoch.epoch}/{recipe.epochs}: loss {loss:.3f}; validation: clean {epoch.clean_accuracy:.1%}, "
            f"robust {epoch.robust_accuracy:.1%}, calibration error {epoch.calibration_error:.1%}; "
            f"{epoch.seconds:.1f} s"
        )
        if self.catastrophic_overfitting == epoch.epoch:
            progress.say("Catastrophic overfitting: the network resists its training attack, but not a stronger one.")

    def _require_room(self) -> None:
        needed = COPIES_ON_DISK * sum(weight.nbytes for weight in self.trainer.network.parameters())
        if (free := shutil.disk_usage(self.folder).free) < needed:
            raise InputError(f"the run needs up to {needed >> 20} MB in {self.folder}, where {free >> 20} MB are free")

    def _write_state(self) -> None:
        state = {
            "format": STATE_FORMAT,
            "trainer": self.trainer.state_dict(),
            "history": [epoch.model_dump() for epoch in self.history],
            "best": torch.frombuffer(bytearray(self.best_weights), dtype=torch.uint8),
        }
        content = io.BytesIO()
        torch.save(state, content)  # given a file, it would report a full disk as "unexpected pos"
        with replacing(self._state_path) as scratch:
            scratch.write_bytes(content.getbuffer())

    def _read_state(self) -> dict[str, Any] | None:
        for leftover in self.folder.glob(".*.partial"):
            leftover.unlink()
        if not self._state_path.exists():
            return None
        with blaming(f"cannot resume from {self._state_path}: delete it to start again"):
            state = torch.load(self._state_path, "cpu", weights_only=True)
            if state["format"] != STATE_FORMAT:
                raise ValueError("a later release wrote it")
            return state

    def _resume(self, state: dict[str, Any]) -> None:
        self.trainer.load_state_dict(state["trainer"])
        self.history = [Epoch(**epoch) for epoch in state["history"]]
        self.best_weights = state["best"].numpy().tobytes()
        if self.distributed.first:
            self._write_log()

    def _write_log(self) -> None:
        with replacing(self.folder / LOG_FILE) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(Epoch.model_fields), lineterminator="\n")
            writer.writeheader()
            writer.writerows(epoch.model_dump() for epoch in self.history)

    def _save_good_weights(self) -> str:
        """Writes out the weights of the epochs that went well, and says what to do."""
        state = self._read_state() if self.distributed.first else None
        if not state:
            return "try a lower --lr"
        self._resume(state)
        for name, weights in (("best", self.best_weights), ("last", self.trainer.weights())):
            with replacing(self.folder / f"{name}.safetensors") as scratch:
                scratch.write_bytes(weights)
        return f"the best and the last good weights are in {self.folder}; try a lower --lr"


def validate(model: nn.Module, images: ImageSet, recipe: Recipe, device: torch.device) -> dict[str, float]:
    """Clean accuracy, calibration error, and accuracy under CW∞, which is closer to a full evaluation than PGD is."""
    threat = recipe.threat

    def measure(part: slice) -> Tensor:
        x, y = images.read(part).to(device), images.labels[part].to(device)
        confidence, predicted = model(x).float().softmax(1).max(1)
        correct = predicted == y
        robust = correct.clone()
        if correct.any():
            x, y = x[correct], y[correct]
            grad_fn = make_grad_fn(model, lambda scores, rows: margin(scores, y[rows]))
            x_adv = descend(grad_fn, threat, x, threat.sample(x), cosine_sizes(recipe.validation_steps, threat.reach))
            with true_float32(device):  # 16 bits would round a small perturbation
                robust[correct] = model(x_adv).argmax(1) == y
        return torch.stack([confidence, correct, robust]).cpu()

    model.eval()
    with seeded(0), torch.inference_mode(False), torch.no_grad(), autocast(device, recipe):
        confidence, correct, robust = torch.cat(Batcher(recipe.batch_size).run(len(images), measure), 1).double()
    return {
        "clean_accuracy": correct.mean().item(),
        "robust_accuracy": robust.mean().item(),
        "calibration_error": calibration_error(confidence.numpy(), correct.numpy()),
    }


def overfitting_began(history: Sequence[Epoch], recipe: Recipe, pretrained: bool = False) -> int | None:
    """The first epoch in which the network resists its training attack, but no longer a stronger one."""
    if recipe.method == "standard":
        return None
    peak = 0.0
    for epoch in history:
        apparent = min(epoch.train_accuracy, epoch.clean_accuracy)
        # A pretrained network begins accurate and not robust, so only a fall counts.
        collapsed = epoch.robust_accuracy < max(peak / 2, 0 if pretrained else apparent / 5)
        if collapsed and apparent - epoch.robust_accuracy > 0.35 and epoch.epoch / recipe.epochs > recipe.eps_warmup:
            return epoch.epoch
        peak = max(peak, epoch.robust_accuracy)
    return None
