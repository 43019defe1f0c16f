"""What robench can find out about a model while attacking it, and what it does about each."""

from enum import Enum


class Finding(Enum):
    PROBABILITIES = "The model returns probabilities or other transformed scores, so the attack followed its logits."
    ODD_SCALE = "The logits are saturated or nearly flat, which blinds cross-entropy, so the loss ignored their scale."
    ENSEMBLE = "The model runs several classifiers, or one several times. Sieve attacks their logits too."
    STILL_GAINING = "Some images were still gaining when the search was due to stop, so it went on for longer."
    CUT_SHORT = "The attack was still breaking images in its last steps, so more --steps would lower this figure."
    RANDOM = "The model's output is random, so gradients and accuracy were averaged over fresh draws."
    BATCH_DEPENDENT = "The model's output depends on the other images in a batch, so each image was run alone."
    STATEFUL = "The model's scores depend on its earlier calls, so its state was reset after each call."
    ROUNDING = "The model rounds values that depend on its input, which hides their gradient."
    THRESHOLD = "The model's scores jump where values cross a threshold, and the gradient does not show that."
    ARGMAX = "The model's scores depend on an argmax or a ranking, and the gradient does not show that."
    QUANTISED = "The model has quantised layers, which pass on no gradient."
    INNER_GRADIENT = "The model takes a gradient inside its forward pass, so its own gradient is incomplete."
    DETACHED = "The model's gradient is not that of what it computes: it uses detach, no_grad or a custom backward."
    UNTRACED = "Part of the model's computation happens outside PyTorch's operators, where no gradient can follow."
    BRANCHES = "The model takes other branches on some images than on others, and the gradient does not show that."
    SHATTERED = "The model's gradient changes completely within a fraction of a grey level, so it is mostly noise."
    SATURATED = "Most of the model's tanh or sigmoid units are saturated, and pass on no gradient."
    ZERO_GRADIENT = "Gradients are zero where the model is still right, so they say nothing about those images."
    BAD_GRADIENT = "Some gradients are NaN or infinite, so those values were taken as zero."
    NO_GRADIENT = "The model cannot be differentiated."
    BAD_OUTPUT = "The model returned NaN for some images, which were counted as wrong."
    BPDA = "The attack followed a BPDA gradient in place of the model's own."
    USER_GRADIENT = "The attack followed the gradient of the given --surrogate or --bpda."
    TRANSFER_ONLY = "Unlike sieve, this attack tried no other gradient, so it is only as strong as the one given."
    UNBREAKABLE = "Gradients failed to break images even with no limit on the perturbation, so they mislead."
    RECHECK_FAILED = "Some images that sieve had dismissed were broken after all."
    ESCALATED = "Every survivor was attacked again: from the boundary, with softened gradients and by random search."
    MISLED = "Many images broke that gradient descent had put far out of reach, so the model masks its gradients."
    UNSETTLED = "The attacks were still breaking images when sieve reached its limit."
    FEW_CLASSES = "AutoAttack's DLR losses need four classes, so only its other parts ran."
    OUTSIDE = "Some of the attack's examples lay outside the threat model and did not count."
    IDLE = "The attack barely changed the images, so its result says little."
    BLINDED = "The model's scores or gradients can blind an attack that, as this one does, takes them as they are."
    UNDERUSED = "Some examples use less than half of ε, so the attack was not at full strength."
    TRANSFER_WON = (
        "Another model's examples broke more images than this model's own, a sign that it masks its gradients."
    )


HIDES_GRADIENT = frozenset(
    {
        Finding.ROUNDING,
        Finding.THRESHOLD,
        Finding.ARGMAX,
        Finding.QUANTISED,
        Finding.INNER_GRADIENT,
        Finding.DETACHED,
        Finding.UNTRACED,
        Finding.BRANCHES,
        Finding.SHATTERED,
        Finding.ZERO_GRADIENT,
        Finding.NO_GRADIENT,
    }
)
"""BPDA may be the answer to these."""
MISLEADING = HIDES_GRADIENT | {Finding.SATURATED, Finding.BAD_GRADIENT, Finding.BAD_OUTPUT, Finding.UNBREAKABLE}
ESCALATING = MISLEADING | {Finding.RECHECK_FAILED}

OF_THE_ATTACK = frozenset({Finding.OUTSIDE, Finding.IDLE, Finding.TRANSFER_ONLY})
"""These say nothing against another attack on the same model."""

SUSPECT = MISLEADING | {
    *OF_THE_ATTACK,
    Finding.RANDOM,
    Finding.BATCH_DEPENDENT,
    Finding.STATEFUL,
    Finding.MISLED,
    Finding.UNSETTLED,
    Finding.BLINDED,
    Finding.UNDERUSED,
    Finding.TRANSFER_WON,
}


def sentences(findings: set[Finding]) -> list[str]:
    return [finding.value for finding in Finding if finding in findings]


def codes(findings: set[Finding]) -> list[str]:
    """These are stored, so a finding may be reworded but not renamed."""
    return [finding.name.lower() for finding in Finding if finding in findings]
