"""Directions from a surrogate's gradients, which cost no queries."""

import random
from dataclasses import replace

import torch
from torch import Tensor

from robench.attacks.base import Problem
from robench.attacks.criterion import are_probabilities, score_of
from robench.attacks.descent import Loss, cosine_sizes, descend, make_grad_fn
from robench.attacks.masking.surrogates import Surrogate
from robench.attacks.queries.state import Search
from robench.attacks.threats import searchable
from robench.runtime.batching import Batcher, fitting_batch_size

TRANSFER_STEPS = 10
MOST_SHIFT = 1 / 16
"""Of the image's side. Gradients at random shifts owe less to the surrogate's own strides, and so transfer better."""


class Prior:
    def __init__(self, problem: Problem, generator: random.Random) -> None:
        assert problem.model.prior is not None
        self.surrogate, self.generator, self.threat = problem.model.prior, generator, searchable(problem.threat)
        self.criterion = replace(problem.criterion, reject=None)  # the surrogate need not have that class
        sample = problem.x_clean[:1]
        self._on_logit_scale = Surrogate(logarithm=are_probabilities(self.surrogate(sample.clone()))).on_logit_scale
        self._batcher = Batcher(fitting_batch_size(self.surrogate, self.surrogate, sample))

    def transfer(self, search: Search, shifted: bool) -> Tensor:
        """The direction of a white-box attack on the surrogate."""
        threat, x_clean = self.threat, search.x_clean

        def loss(logits: Tensor, places: Tensor) -> Tensor:
            return self.criterion.cross_entropy(logits, search.rows[places], standardised=True)

        grad_fn = make_grad_fn(lambda x: self._logits(x, shifted), loss)
        sizes = cosine_sizes(TRANSFER_STEPS, 0.6 * threat.reach)
        x = descend(grad_fn, threat, x_clean, x_clean, sizes, momentum=0.9, batcher=self._batcher)
        return threat.direction(x - x_clean)

    def gradient(self, search: Search, x: Tensor, shifted: bool, diverse: bool) -> Tensor:
        """Of the margin over each image's rival class, or of a random mix of the logits (Tashiro et al.'s ODS)."""
        labels = self.criterion.labels[search.rows]

        def margin(logits: Tensor, places: Tensor) -> Tensor:
            rivals = search.rivals[places].clamp_max(logits.shape[1] - 1)
            return score_of(logits, labels[places]) - score_of(logits, rivals)

        loss: Loss = (lambda logits, _: (logits * torch.randn_like(logits)).sum(1)) if diverse else margin
        grad_fn = make_grad_fn(lambda x: self._logits(x, shifted), loss)
        places = torch.arange(len(x), device=x.device)
        return self._batcher.map(lambda *part: grad_fn(*part)[1], x, places).nan_to_num_(0, 0, 0)

    def _logits(self, x: Tensor, shifted: bool) -> Tensor:
        most = [round(MOST_SHIFT * side) if shifted else 0 for side in x.shape[2:]]
        return self._on_logit_scale(self.surrogate(x.roll([self.generator.randint(-one, one) for one in most], (2, 3))))
