"""The training loop, an epoch at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from robench.errors import InputError, ModelError
from robench.models.architectures.network import batch_norms
from robench.models.classifier import Classifier
from robench.models.factories import is_own_code
from robench.progress import Advance
from robench.registry.weights import as_classifier, encode_weights, fresh_network
from robench.runtime.batching import is_out_of_memory
from robench.runtime.numerics import reproducible
from robench.runtime.seeding import derive_seed, seeded
from robench.runtime.working_copy import duplicate
from robench.training.batches import BatchLoader, augment
from robench.training.centre_taps import use_centre_taps
from robench.training.distributed import Distributed
from robench.training.methods import Method, autocast, update_average
from robench.training.optimizers import Optimizer, initialise, rate_factor
from robench.training.plan import TrainingPlan
from robench.training.probe import PROBE_IMAGES, fit_head
from robench.training.start import Trainable

STEPS_BETWEEN_CHECKS = 50
"""Reading the loss synchronises a GPU with the host."""
BN_MOMENTUM = 0.1
BN_LAG_STEPS = 32
"""For so many steps, batch norm's running statistics still reflect the untrained weights."""
BN_SMALLEST_BATCH = 16
"""A smaller batch would replace the statistics of a pretrained network with noise."""


class Diverged(ArithmeticError):
    """The loss or a weight is no longer a finite number."""


class Trainer:
    """An epoch's randomness comes from the seed and its number alone, so a resumed run needs only `state_dict`."""

    def __init__(self, plan: TrainingPlan, distributed: Distributed) -> None:
        self.plan, self.recipe, self.distributed = plan, plan.recipe, distributed
        self.local_batch = min(self.recipe.batch_size, len(plan.train)) // distributed.count
        """This process's part of a batch."""
        if self.local_batch < 2:
            raise InputError(f"a batch is too small to give two images to each of {distributed.count} processes")
        self.steps_per_epoch = len(plan.train) // (self.local_batch * distributed.count)
        self.steps = self.steps_per_epoch * self.recipe.epochs
        self.step = 0
        self.loader = BatchLoader(plan.train, distributed.device)
        with seeded(derive_seed(plan.seed, "weights")), torch.inference_mode(False):
            self.model = self._first_model()
            self.network = self.model.network
            initialise(self.network, self.recipe.init)
            if distributed.device.type == "cpu" and not plan.start:
                use_centre_taps(self.network)
            self.model.to(distributed.device, memory_format=_layout(self.model, plan, distributed.device))  # type: ignore[call-overload]
            self.result = duplicate(self.model) if self.recipe.ema else self.model
            """What is validated and kept: the average of the weights, if the recipe takes one."""
            head = plan.start.head if plan.start else ()
            self._head = [weight for key, weight in self.network.named_parameters() if key in head]
            self.optimizer = Optimizer(self.network, self.recipe, self._head)
        self._totals = torch.zeros(3, device=distributed.device)

    def _first_model(self) -> Classifier | Trainable:
        if not (start := self.plan.start):
            return as_classifier(fresh_network(self.plan.card), self.plan.card)
        model = start.model.copy()
        model.keeps_statistics = start.pretrained and self.local_batch < BN_SMALLEST_BATCH
        return model

    @property
    def rate(self) -> float:
        return rate_factor(self.recipe, min(self.step, self.steps - 1), self.steps)

    def train_epoch(self, advance: Advance) -> tuple[float, float]:
        """Returns the mean loss, and the accuracy on the examples that were trained on."""
        epoch = self.step // self.steps_per_epoch
        method = Method(self.model.train(), self.recipe, self._update)
        with _training(self.distributed.device), seeded(derive_seed(self.plan.seed, epoch, self.distributed.rank)):
            self._totals = torch.zeros(3, device=self.distributed.device)
            if not self.step and self.plan.start and self.plan.start.has_new_classes:
                self._fit_head()
            for x, y in self.loader.batches(self._order(epoch)):
                if self.step * BN_MOMENTUM < 1:
                    # A plain mean of the batches at first, so that the placeholder statistics do not persist.
                    for layer in batch_norms(self.model):
                        layer.momentum = 1 / (self.step + 1)
                method.done = (self.step + 1) / self.steps
                method.train(augment(x, self.recipe.shift, bool(self.recipe.flip)), y)
                if self.recipe.ema:
                    update_average(self.result, self.model, self.recipe.ema, self.step)
                self.step += 1
                advance(1)
                if self.step % STEPS_BETWEEN_CHECKS == 0:
                    _require_finite([self._totals])
            if self.step < BN_LAG_STEPS and not self.plan.card.base:
                update_bn(self.loader.batches(self._order(epoch)), self.result)
            buffers = (*self.model.buffers(), *self.result.buffers())
            statistics = [tensor for tensor in buffers if tensor.ndim == 1 and tensor.is_floating_point()]
            self.distributed.average(statistics)
            _require_finite([self._totals, *self.network.parameters(), *statistics])
        loss, accuracy, updates = self._totals.tolist()
        return loss / updates, accuracy / updates

    def _fit_head(self) -> None:
        order = self._order(0)[: max(1, PROBE_IMAGES // self.local_batch)]
        fit_head(self.model, self._head, self.loader.batches(order), autocast(self.distributed.device, self.recipe))
        self.distributed.average([weight.detach() for weight in self._head])

    def _order(self, epoch: int) -> Tensor:
        """This process's rows for each step. All processes shuffle alike, and a last short batch is left out."""
        generator = torch.Generator().manual_seed(derive_seed(self.plan.seed, epoch, "order"))
        rows = torch.randperm(len(self.plan.train), generator=generator)
        shape = torch.Size([self.steps_per_epoch, self.distributed.count, self.local_batch])
        return rows[: shape.numel()].view(shape)[:, self.distributed.rank]

    def _update(self, loss: Tensor, scores: Tensor, labels: Tensor) -> None:
        metrics = torch.stack([loss, (scores.argmax(1) == labels).float().mean(), torch.ones_like(loss)])
        self.distributed.average([metrics, *(w.grad for w in self.network.parameters() if w.grad is not None)])
        self._totals += metrics
        self.optimizer.step(self.rate)

    def weights(self) -> bytes:
        """The result so far, as a weights file."""
        return encode_weights(self.result.network.state_dict(), self.recipe.store_as)

    def state_dict(self) -> dict[str, Any]:
        return {
            "epochs": self.step // self.steps_per_epoch,
            "model": self.model.state_dict(),
            "result": self.result.state_dict(),
            "optimizer": self.optimizer.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["epochs"] * self.steps_per_epoch
        self.model.load_state_dict(state["model"])
        self.result.load_state_dict(state["result"])
        self.optimizer.load_state_dict(state["optimizer"])


def _layout(model: nn.Module, plan: TrainingPlan, device: torch.device) -> torch.memory_format:
    """Channels last is faster, but a user's network that calls `view` on a feature map cannot run in it."""
    if plan.start or is_own_code(plan.card.architecture):
        try:
            trial = duplicate(model).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
            trial.eval()(torch.zeros(2, *plan.train.shape, device=device))
        except (ModelError, RuntimeError):
            return torch.preserve_format
    return torch.channels_last


def _require_finite(tensors: list[Tensor]) -> None:
    if not torch.stack([tensor.sum(dtype=torch.float32) for tensor in tensors]).isfinite().all():
        raise Diverged("the loss is no longer a finite number")


@contextmanager
def _training(device: torch.device) -> Iterator[None]:
    """Gradients on, whatever the caller has set."""
    try:
        with reproducible(device), torch.enable_grad():
            yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(f"a training batch does not fit in the memory of {device}: lower --batch-size") from error
