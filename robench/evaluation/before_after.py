"""A model before and after fine-tuning, under sieve on the same held-out images."""

from math import prod
from typing import Any

import torch

from robench import progress
from robench.errors import first_line
from robench.evaluation.config import EvalConfig
from robench.evaluation.robustness import evaluate
from robench.evaluation.task import EvalTask
from robench.execution.executor import Executor
from robench.loading.model_and_data import load_model_and_data
from robench.loading.starting_model import OldModel
from robench.registry.weights import clean_accuracy
from robench.results.training import BeforeAndAfter
from robench.training.plan import TrainingPlan

SMALL_IMAGES, LARGE_IMAGES, SMALL_PIXELS = 1000, 250, 64 * 64
"""How many images are attacked by default, so that the comparison does not cost more than the training."""


class FineTuningEvaluation:
    """Making one runs `attack`'s checks on the old model, so that wrong preprocessing stops the run before training."""

    def __init__(self, plan: TrainingPlan, before: OldModel, samples: int | None, device: torch.device) -> None:
        self.plan, self.before, self.device = plan, before, device
        usual = min(SMALL_IMAGES if prod(plan.card.size) <= SMALL_PIXELS else LARGE_IMAGES, len(plan.test))
        self.samples = usual if samples is None else samples
        self.config = EvalConfig([plan.recipe.threat], ["sieve"], seed=plan.seed)
        self.old = None
        if before.match.complete:
            options: dict[str, Any] = before.options | {"samples": self.samples or usual}
            with progress.shown(False):  # it has been loaded once, and said all that already
                self.old = EvalTask(load_model_and_data(before.model, device=device, **options), self.config)

    def run(self) -> BeforeAndAfter:
        """For when the new model is registered. A failure is reported in the record, since the training stands."""
        card, match = self.plan.card, self.before.match
        fields: dict[str, Any] = {"base_classes": match.outputs, "classes": card.class_count}
        try:
            with Executor(self.device) as executor:
                options: dict[str, Any] = self.before.data | {"samples": self.samples}
                new = load_model_and_data(f"{card.name}@{card.dataset}", device=self.device, **options)
                if self.old:
                    (fields["before"],) = evaluate(self.old, executor)
                if self.old and self.plan.start and not match.keeps_head:
                    restricted = self.plan.start.model.classifier
                    fields["restricted_clean_accuracy"] = clean_accuracy(restricted, new.images, self.device)
                (fields["after"],) = evaluate(EvalTask(new, self.config), executor)
        except Exception as error:
            fields["failure"] = first_line(error)
        return BeforeAndAfter(**fields)
