"""Grad-CAM of a few images as an attack on them grows."""

import base64
import io
from collections.abc import Iterator
from dataclasses import replace

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from robench.analysis.gradcam import GradCam
from robench.attacks.base import Attack
from robench.attacks.threats import Threat
from robench.evaluation import gallery, judge
from robench.evaluation.measurement import Measured, analysis_fields, measure, pixels
from robench.evaluation.robustness import attack_images
from robench.evaluation.spectrum import layers_of
from robench.evaluation.task import EvalTask, Run
from robench.execution.executor import Executor
from robench.execution.runner import ModelSetup
from robench.results.analysis import Explanation
from robench.runtime.numerics import true_float32


def make_examples(task: EvalTask, executor: Executor) -> list[Measured]:
    with task.started(executor) as run:
        return [_examples(run, attack, threat) for attack, threat in task.config.pairs]


def _examples(run: Run, attack: Attack, threat: Threat) -> Measured:
    if run.task.config.full_strength:
        return measure(run, attack, threat, [pixels])
    results = attack_images(run, attack, [threat], keep_examples=True)
    return Measured(threat, results.attacked[0], results.findings)


def explanations(
    task: EvalTask, device: torch.device, layer: str | None, source: str, made: list[Measured]
) -> Iterator[Explanation]:
    """The first of `made` are the clean images. They are so few that their maps are made in this process."""
    loaded, x_clean = task.loaded, made[0].columns["example"].to(device)
    names = loaded.images.classes or [str(label) for label in range(loaded.class_count)]
    setup = ModelSetup.of(loaded.images, task.config.batch_size)
    with setup.prepared([loaded.classifier], device, [loaded.diagnostics]) as ([model], _):
        layers = layers_of(model.unmodified, x_clean, loaded.name, loaded.class_count)
        grad_cam = GradCam.at(layers, model.differentiable(model.unmodified), x_clean[:2], layer)
        for examples in made:
            x, findings = examples.columns["example"].to(device), set(examples.findings)
            scored = judge.score(model, x, task.criterion.to(device), findings)
            with true_float32(device):
                cams = model.batcher.map(grad_cam, x, scored["prediction"])
            if examples is made[0]:
                clean_cams = cams
            similarity = functional.cosine_similarity(cams.flatten(1), clean_cams.flatten(1)).clamp_max(1)
            fields = analysis_fields(task, task.config.attacks[0], replace(examples, findings=findings))
            for at, label in enumerate(loaded.images.labels.tolist()):
                predicted, distance = int(scored["prediction"][at]), float((x[at] - x_clean[at]).abs().max())
                fields["pixel_distance"] = distance
                yield Explanation(
                    **fields,
                    source=source,
                    image=at,
                    index=int(loaded.images.store_rows[at]),
                    file=loaded.images.files[at],
                    label=names[label],
                    prediction=names[predicted],
                    correct=predicted == label,
                    confidence=float(scored["confidence"][at]),
                    layer=grad_cam.layer,
                    cam=cams[at].cpu().double().round(decimals=4).tolist(),
                    cam_similarity=float(similarity[at]) if cams[at].any() and clean_cams[at].any() else None,
                    picture=_png(x[at]),
                    perturbation=_png(gallery.amplified(x[at], x_clean[at])),
                )


def _png(image: Tensor) -> str:
    """Channels other than RGB are averaged."""
    values = image.permute(1, 2, 0) if len(image) == 3 else image.mean(0)
    Image.fromarray((values * 255).round().byte().cpu().numpy()).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()
