"""What robench can find out about a model while attacking it, and what it does about each."""

from enum import Enum


class Finding(Enum):
    PROBABILITIES = "The model returns probabilities or squashed scores, so the attack followed the logits behind them."
    ODD_SCALE = "The logits are saturated or nearly flat, which blinds cross-entropy, so the loss ignored their scale."
    ENSEMBLE = "The model averages probabilities, which hides its confident members, so their logits were attacked too."
    HIDDEN_SCORES = "The model hides the scores of some classes, so its last layer's were followed where they fit."
    STILL_GAINING = "Some images were still gaining when the search was due to stop, so it went on for longer."
    UNSETTLED = "Longer or restarted searches broke images that short ones had put out of reach."
    CUT_SHORT = "The attack was still breaking images in its last steps, so more --steps would lower this figure."
    RANDOM = "The model's output is random, so gradients and accuracy were averaged over fresh draws."
    BATCH_DEPENDENT = "The model's output depends on the other images in a batch, so each image was run alone."
    ZERO_GRADIENT = "Gradients are zero where the model is still right, so they say nothing about those images."
    SATURATED = "Most of the model's tanh or sigmoid units are saturated, and pass on no gradient."
    BAD_GRADIENT = "Some gradients are NaN or infinite, so those values were taken as zero."
    NO_GRADIENT = "The model cannot be differentiated."
    STRAIGHT_THROUGH = "A straight-through gradient stood in for the model's own."
    BAD_OUTPUT = "The model returned NaN for some images, which were counted as wrong."
    SEARCH_WON = "Gradient-free search got further than gradients did, so the gradients mislead."
    UNBREAKABLE = "Gradients failed to break images even with no limit on the perturbation, so they mislead."
    ESCALATED = "The survivors were attacked again with smoothed gradients and gradient-free search."
    FEW_CLASSES = "AutoAttack's DLR losses need four classes, so only its other parts ran."
    OUTSIDE = "Some of the attack's examples lay outside the threat model and did not count."
    BLINDED = "The model's scores or gradients can blind an attack that, as this one does, takes them as they are."
    UNDERUSED = "Some examples use less than half of ε, so the attack was not at full strength."
    TRANSFER_WON = (
        "Another model's examples broke more images than this model's own, a sign that it masks its gradients."
    )


MISLEADING = frozenset(
    {
        Finding.HIDDEN_SCORES,
        Finding.ZERO_GRADIENT,
        Finding.SATURATED,
        Finding.BAD_GRADIENT,
        Finding.NO_GRADIENT,
        Finding.BAD_OUTPUT,
        Finding.SEARCH_WON,
        Finding.UNBREAKABLE,
    }
)
ESCALATING = MISLEADING | {Finding.UNSETTLED}

SUSPECT = MISLEADING | {
    Finding.RANDOM,
    Finding.BATCH_DEPENDENT,
    Finding.BLINDED,
    Finding.UNDERUSED,
    Finding.TRANSFER_WON,
}


def sentences(findings: set[Finding]) -> list[str]:
    return [finding.value for finding in Finding if finding in findings]
