"""The only way in which a query attack reaches the model. It counts each image's queries, and keeps the answers."""

from collections.abc import Callable

import torch
from torch import Tensor

from robench.attacks.base import Problem
from robench.attacks.criterion import are_probabilities, rounding_margin
from robench.attacks.masking.surrogates import Surrogate
from robench.attacks.threats import Threat, per_image

Rounding = Callable[[Threat, Tensor, Tensor], Tensor]
"""From examples and their clean images to the examples as they will be saved."""


class Oracle:
    """`rows` index the problem's images."""

    def __init__(self, problem: Problem, spent: Tensor, rounding: Rounding | None = None) -> None:
        self.problem, self.log, self.spent, self._rounding = problem, problem.log.queries, spent, rounding
        self._on_logit_scale = Surrogate(logarithm=are_probabilities(problem.clean_scores)).on_logit_scale
        logits, self.all_rows = self._on_logit_scale(problem.clean_scores), torch.arange(len(spent)).to(spent.device)
        self._tolerance = rounding_margin(logits)
        self.clean_margins, self.clean_rivals = self._read(self.all_rows, problem.clean_scores)

    def has_queries(self, rows: Tensor) -> Tensor:
        return self.spent[rows] < self.log.limit

    def ask(self, rows: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """The margins, which are -∞ where the criterion is met, and the classes that are nearest to meeting it."""
        log, model = self.log, self.problem.model
        if self._rounding:
            threat, x_clean = self.problem.threat, self.problem.x_clean[rows]
            # The search on labels also asks outside the ball, where nothing is saved.
            x = torch.where(per_image(threat.contains(x, x_clean)), self._rounding(threat, x, x_clean), x)
        self.spent[rows] += 1
        self.problem.advance(len(rows) / (len(self.spent) * log.limit))
        # A kept answer holds only for the same query to a model with the same clean scores.
        question = torch.stack([x.sum((1, 2, 3)), self.clean_margins[rows]])
        if log.asked < len(log.answers) and torch.equal(log.answers[log.asked][:2].to(x.device), question):
            model.passes.forward += len(rows)
        else:
            del log.answers[log.asked :]
            log.answers.append(torch.cat([question, torch.stack(self._read(rows, model.exact(x)))]))
        margins, rivals = log.answers[log.asked][2:].to(x.device)
        log.asked += 1
        return margins, rivals.long()

    def _read(self, rows: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        criterion = self.problem.criterion.subset(rows)
        margins, rivals = self.problem.criterion.gaps(self._on_logit_scale(scores), rows).min(1)
        is_tie = (margins == 0) & criterion.is_reached(scores.argmax(1))
        is_met = is_tie | (margins < -self._tolerance[rows])
        # The judge counts NaN as a wrong answer, but not as the target.
        unanswered = -torch.inf if criterion.targets is None else torch.inf
        margins = margins.masked_fill(is_met, -torch.inf).nan_to_num(unanswered, torch.inf, -torch.inf)
        return margins, rivals if criterion.targets is None else criterion.targets
