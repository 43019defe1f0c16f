"""The only way in which a query attack reaches the model. It counts each image's queries, and keeps the answers."""

import torch
from torch import Tensor

from robench.attacks.base import Problem
from robench.attacks.criterion import are_probabilities, spread
from robench.attacks.masking.surrogates import Surrogate


class Oracle:
    """`rows` index the problem's images."""

    def __init__(self, problem: Problem, spent: Tensor) -> None:
        self.problem, self.log, self.spent = problem, problem.log.queries, spent
        self._on_logit_scale = Surrogate(logarithm=are_probabilities(problem.clean_scores)).on_logit_scale
        logits, self.all_rows = self._on_logit_scale(problem.clean_scores), torch.arange(len(spent)).to(spent.device)
        # An example must be wrong by more than rounding, or another batch size would undo it.
        self._tolerance = 2e-5 * spread(logits)
        self.clean_margins, self.clean_rivals = self._read(self.all_rows, problem.clean_scores)

    def has_queries(self, rows: Tensor) -> Tensor:
        return self.spent[rows] < self.log.limit

    def ask(self, rows: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """The margins, which are -∞ where the criterion is met, and the classes that are nearest to meeting it."""
        log, model = self.log, self.problem.model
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
