"""The checks that precede every attack: a few images, the same whatever the seed, say how the model can be attacked."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from robench.attacks.findings import Finding
from robench.attacks.masking.diagnostics import Diagnostics
from robench.attacks.masking.gradient_checks import check_gradients
from robench.attacks.masking.output_checks import check_outputs, find_heads, find_logits
from robench.attacks.masking.surrogates import Surrogate
from robench.attacks.masking.trace import ScoreFn
from robench.models.classifier import Access
from robench.runtime.batching import Batcher


@torch.no_grad()
def examine(model: ScoreFn, x: Tensor, batcher: Batcher, access: Access = Access.GRADIENTS) -> Diagnostics:
    diagnostics, scores = Diagnostics(), batcher.map(model, x)
    # A trace would look inside a model that offers only its outputs. Labels have no logits to recover.
    heads = find_heads(model, x[: batcher.size]) if access == Access.GRADIENTS else {}
    inner = find_logits(diagnostics, scores, heads) if access > Access.LABELS else []
    logits_of = replace(diagnostics.logits, keeps_prediction=False)(model)
    check_outputs(diagnostics, partial(batcher.map, logits_of), partial(batcher.map, model), x, scores)
    if access < Access.GRADIENTS:
        diagnostics.findings.add(Finding.NO_GRADIENT)
        return diagnostics
    if Finding.RANDOM in diagnostics.findings:
        diagnostics.logits = replace(diagnostics.logits, keeps_prediction=False)
        inner = [replace(one, keeps_prediction=False) for one in inner]
    last = [Surrogate((index,), keeps_prediction=diagnostics.logits.keeps_prediction) for index in list(heads)[-1:]]
    check_gradients(diagnostics, model, x, scores.argmax(1), inner, last)
    return diagnostics
