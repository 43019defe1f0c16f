"""What robench can find out about a model while attacking it, and what it does about each."""

from enum import Enum


class Finding(Enum):
    PROBABILITIES = "The model returns probabilities or other transformed scores, so the attack used its logits."
    ODD_SCALE = "The logits are too large or too small for cross-entropy, so the attack used a scale-invariant loss."
    ENSEMBLE = "The model runs several classifiers, or one several times. Sieve attacks their logits too."
    STILL_GAINING = "The attack had not converged on some images, so it ran for more steps."
    CUT_SHORT = "The attack was still succeeding in its last steps, so more --steps would lower the robust accuracy."
    RANDOM = "The model's output is random, so gradients (EOT) and accuracy were averaged over several samples."
    BATCH_DEPENDENT = "The model's output depends on the other images in a batch, so each image was run alone."
    STATEFUL = "The model's scores depend on its earlier calls, so its state was reset after each call."
    ROUNDING = "The model rounds values that depend on its input, which masks their gradient."
    THRESHOLD = "The model's scores jump where values cross a threshold, which masks the gradient."
    ARGMAX = "The model's scores depend on an argmax or a ranking, which is not differentiable."
    QUANTISED = "The model has quantised layers, which are not differentiable."
    INNER_GRADIENT = "The model takes a gradient inside its forward pass, so its own gradient is incomplete."
    DETACHED = "The model's gradient is inexact: it uses detach, no_grad or a custom (straight-through) backward."
    UNTRACED = "Part of the model runs outside PyTorch, where autograd cannot follow it."
    BRANCHES = "The model's control flow depends on its input, and the gradient does not reflect that."
    SHATTERED = "The model's gradients are shattered: they change completely within a fraction of a grey level."
    SATURATED = "Most of the model's tanh or sigmoid units are saturated, so their gradients vanish."
    ZERO_GRADIENT = "Gradients are zero on some correctly classified images, a sign of gradient masking."
    BAD_GRADIENT = "Some gradients are NaN or infinite, so those values were set to zero."
    NO_GRADIENT = "The model gives no gradient."
    NOT_CONVERTED = "The ONNX model could not be converted faithfully to PyTorch, so only its scores were queried."
    CONVERSION_DIFFERS = "The ONNX model's conversion, which gave the gradients, differs from it on some images."
    BAD_OUTPUT = "The model returned NaN for some images, which were counted as misclassified."
    BPDA = "The attack used BPDA in place of the model's own gradient."
    USER_GRADIENT = "The attack used the gradient of the given --surrogate or --bpda."
    TRANSFER_ONLY = "Unlike sieve, this attack tried no other gradient, so it is only as strong as the one given."
    UNBREAKABLE = "An unbounded gradient attack failed on some images, a sign of obfuscated gradients."
    RECHECK_FAILED = "A recheck found adversarial examples for some images that sieve had pruned as robust."
    ESCALATED = "Sieve escalated: it attacked every remaining image again, with its stronger and independent attacks."
    MISLED = "Many images that looked safe to gradient descent fell to other attacks, a sign of gradient masking."
    UNSETTLED = "The attacks were still finding adversarial examples when sieve reached its limit."
    FEW_CLASSES = "AutoAttack's DLR losses need four classes, so only its other attacks ran."
    OUTSIDE = "Some of the attack's examples lay outside the threat model and did not count."
    IDLE = "The attack barely changed the images, so its result says little."
    BLINDED = "The model's scores or gradients can mislead a gradient attack, and this one does not adapt to them."
    UNDERUSED = "Some examples use less than half of ε, so the attack was not at full strength."
    TRANSFER_WON = "A transfer attack beat the white-box attack on this model, a sign of gradient masking."
    QUERIES_ONLY = "The result holds only for this access and query budget. A white-box attack may leave less accuracy."
    UNCONFIRMED = "The model answered differently when the judge asked about the attack's examples again."
    TRAINING_IMAGES = "The model was trained on some of these images, so it will do worse on new ones."


HIDES_GRADIENT = {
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
"""BPDA may be the answer to these."""
OF_THE_CONVERSION = {Finding.NOT_CONVERTED, Finding.CONVERSION_DIFFERS}
MISLEADING = (
    HIDES_GRADIENT
    | OF_THE_CONVERSION
    | {Finding.SATURATED, Finding.BAD_GRADIENT, Finding.BAD_OUTPUT, Finding.UNBREAKABLE}
)
ESCALATING = MISLEADING | {Finding.RECHECK_FAILED}

OF_THE_ATTACK = {Finding.OUTSIDE, Finding.IDLE, Finding.TRANSFER_ONLY}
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
    Finding.UNCONFIRMED,
}


def sentences(findings: set[Finding]) -> list[str]:
    return [finding.value for finding in Finding if finding in findings]


def codes(findings: set[Finding]) -> list[str]:
    """These are stored, so a finding may be reworded but not renamed."""
    return [finding.name.lower() for finding in Finding if finding in findings]
