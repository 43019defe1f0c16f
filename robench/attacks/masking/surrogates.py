"""Wrappers that predict exactly as the model does, but give an attack better scores and gradients to follow."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from robench.attacks.criterion import spread
from robench.attacks.masking.replay import Replay
from robench.attacks.masking.trace import Call, ScoreFn, Trace, record


@dataclass(frozen=True)
class Surrogate:
    """By default, the model as it is."""

    heads: tuple[int, ...] = ()
    """Follow the mean of these of the trace's heads, in place of the scores."""
    logarithm: bool = False
    """The scores are probabilities."""
    bpda: bool = False
    skips_preprocessing: bool = False
    """BPDA with the identity for everything before the first layer."""
    detached: bool = False
    """The model fails on an input that requires a gradient."""
    keeps_prediction: bool = True
    """Heads are made to predict the model's class. Not for a random model, where the two may be separate samples."""

    @property
    def keeps_scores(self) -> bool:
        return not (self.heads or self.logarithm)

    def __call__(self, model: ScoreFn) -> ScoreFn:
        def run(x: Tensor) -> Tensor:
            replayed = x.requires_grad and (self.bpda or self.skips_preprocessing)
            if not (self.heads or replayed):
                return self.on_logit_scale(model(x))
            trace = record(model, x.detach() if self.detached else x)
            found = trace.heads() if self.heads else []
            # Which calls a model makes may depend on its input.
            if heads := [found[index] for index in self.heads if index < len(found)]:
                logits = torch.stack([self.head_logits(trace, head, x, replayed) for head in heads]).mean(0)
                return with_prediction_of(trace.scores.tensor, logits) if self.keeps_prediction else logits
            if not replayed:
                return self.on_logit_scale(trace.scores.tensor)
            replay = Replay(trace, x, bpda=True, skips_preprocessing=self.skips_preprocessing)
            replay.run(trace.leading_to([trace.scores]))
            smooth = self.on_logit_scale(replay[trace.scores])
            return self.on_logit_scale(trace.scores.tensor.detach()) + (smooth - smooth.detach()).nan_to_num(0, 0, 0)

        return run

    def on_logit_scale(self, scores: Tensor) -> Tensor:
        return scores.float().clamp_min(1e-37).log() if self.logarithm else scores

    def head_logits(self, trace: Trace, head: Call, x: Tensor, replayed: bool = False) -> Tensor:
        """A single logit is that of class 1."""
        replay = Replay(trace, x, bpda=replayed, skips_preprocessing=self.skips_preprocessing)
        lost_its_gradient = x.requires_grad and not head.outputs[0].tensor.requires_grad
        if replayed or lost_its_gradient or trace.is_overwritten(head):
            replay.run(trace.leading_to(head.outputs, head))
        output = replay[head.outputs[0]]
        logits = output.reshape(len(output), -1).float()
        return logits if logits.shape[1] > 1 else functional.pad(logits, (1, 0))


def with_prediction_of(scores: Tensor, logits: Tensor) -> Tensor:
    """`logits`, with the class that `scores` choose raised just clear of the rest wherever the two disagree."""
    fixed, choice = logits.detach(), scores.argmax(1, keepdim=True)
    behind = fixed.amax(1, keepdim=True) - fixed.gather(1, choice)
    increase = behind + (behind > 0) * 1e-3 * spread(fixed)[:, None]
    return logits.scatter_add(1, choice, increase).masked_fill(scores.isnan().any(1, keepdim=True), torch.nan)
