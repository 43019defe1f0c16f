"""`robench.explain`: what models look at as an attack grows."""

import base64
import io
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Unpack

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from robench.analysis.gradcam import GradCam
from robench.attacks.criterion import Criterion
from robench.attacks.findings import Finding
from robench.attacks.model import AttackModel
from robench.errors import InputError
from robench.evaluation import judge
from robench.evaluation.measurement import Inquiry, InquiryOptions, Models, Radii, Trial, layers_of
from robench.loading.group import ModelGroup
from robench.loading.model_and_data import Model, ModelAndData
from robench.loading.options import positive_count
from robench.quantities import listed
from robench.results.explanation import Explanation
from robench.runtime.device import true_float32

USUAL_IMAGES, MOST_IMAGES = 4, 64


@dataclass(frozen=True)
class _Examples:
    source: str
    trial: Trial
    x: Tensor
    findings: set[Finding]


def explain(
    model: Models = None,
    *,
    eps: Radii = None,
    attack: str = "pgd",
    source: Model = None,
    layer: str | None = None,
    **options: Unpack[InquiryOptions],
) -> list[Explanation]:
    """Returns a record for each image, model and ε, starting with the clean image at ε = 0.

    Each model is attacked itself, or all are shown the examples made on `source`. Arguments have the names and
    meanings of the options of `robench explain`.
    """
    inquiry = Inquiry.plan(attack, eps, options, usual=[0.5, 1, 2])
    samples = positive_count(inquiry.source.get("samples", USUAL_IMAGES), "samples")
    if samples > MOST_IMAGES:
        raise InputError(f"a picture grid holds at most {MOST_IMAGES} images, not {samples}: lower --samples")
    if len(inquiry.attacks) > 1 or len(listed(source)) > 1:
        raise InputError("a picture grid shows one --attack from one --source")
    threats = list(dict.fromkeys([replace(inquiry.threats[0], eps=0.0), *inquiry.threats]))
    inquiry = replace(inquiry, threats=threats, source=inquiry.source | {"samples": samples})
    shown = list(dict.fromkeys(listed(model) or [None]))
    everyone = list(dict.fromkeys([*shown, *listed(source)]))
    results: list[Explanation] = []
    with inquiry.running(), ExitStack() as cleanup:
        panel, shared = ModelGroup(everyone, inquiry, cleanup), None
        for index in range(len(shown)) if layer else ():
            with inquiry.layers(panel.loaded(index)) as layers:
                layers.require(layer or "")
        for attacked in listed(source):
            with panel.probing(everyone.index(attacked)) as (loaded, probe):
                shared = _attack(inquiry, loaded, probe)
        for index in range(len(shown)):
            with panel.probing(index) as (loaded, probe):
                results += _explain(inquiry, loaded, probe, layer, shared)
    return sorted(results, key=lambda row: row.image)


def _attack(inquiry: Inquiry, loaded: ModelAndData, probe: AttackModel) -> list[_Examples]:
    made = []
    for trial in inquiry.trials:
        findings: set[Finding] = set()
        batches = inquiry.examples(loaded.name, [probe], loaded.images, trial, findings)
        made.append(_Examples(loaded.name, trial, torch.cat([batch.attacked for batch in batches]), findings))
    return made


def _explain(
    inquiry: Inquiry, loaded: ModelAndData, probe: AttackModel, layer: str | None, shared: list[_Examples] | None
) -> list[Explanation]:
    images, criterion = loaded.images, Criterion(loaded.images.labels.to(probe.device))
    layers, sample = layers_of(loaded, probe.unmodified, probe.device), images.read(slice(2)).to(probe.device)
    grad_cam = GradCam.at(layers, probe.differentiable(probe.unmodified), sample, layer)
    names = images.classes or [str(label) for label in range(loaded.class_count)]
    made, results = shared or _attack(inquiry, loaded, probe), []
    for examples in made:
        ruling = judge.rule(probe, examples.x, criterion, findings := set(examples.findings))
        predictions, delta = ruling.scores.argmax(1), examples.x - made[0].x
        with true_float32(probe.device):
            cams = probe.batcher.map(grad_cam, examples.x, predictions)
        if examples is made[0]:
            clean_cams = cams
        similarity = functional.cosine_similarity(cams.flatten(1), clean_cams.flatten(1)).clamp_max(1)
        for at, (label, predicted) in enumerate(zip(images.labels.tolist(), predictions.tolist(), strict=True)):
            distance = float(delta[at].abs().max())
            results.append(
                Explanation(
                    **inquiry.heading(loaded, examples.trial, findings),
                    pixel_distance=distance,
                    source=examples.source,
                    image=at,
                    label=names[label],
                    prediction=names[predicted],
                    correct=predicted == label,
                    confidence=float(ruling.confidence[at]),
                    layer=grad_cam.layer,
                    cam=cams[at].cpu().double().round(decimals=4).tolist(),
                    cam_similarity=float(similarity[at]) if cams[at].any() and clean_cams[at].any() else None,
                    picture=_png(examples.x[at]),
                    perturbation=_png(0.5 + delta[at] / (2 * distance or 1)),
                )
            )
    return results


def _png(image: Tensor) -> str:
    """Channels other than RGB are averaged."""
    pixels = image.permute(1, 2, 0) if len(image) == 3 else image.mean(0)
    Image.fromarray((pixels * 255).round().byte().cpu().numpy()).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()
