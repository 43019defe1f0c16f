"""What every survivor gets once the pruning, or the gradient that it rests on, is known to be wrong."""

from dataclasses import replace

from robench.attacks.findings import Finding
from robench.attacks.sieve.boundary import attack_from_boundary
from robench.attacks.sieve.random_search import SearchRound
from robench.attacks.sieve.rounds import SPARSE_EXTENSION, GradientRound, Rounds
from robench.attacks.state import MAX_RELATIVE_GAP, AttackState
from robench.attacks.threats import Sparse

FROM_BOUNDARY = ((1, 20), (1 / 2, 50), (1 / 8, 100))
SOFTNESS = (2.0, 0.3, 1.0)
"""One per attempt, since models differ in which suits them."""
GRADIENT_ROUNDS = (
    GradientRound(steps=6, cutoff=1.5, restarts=1, soft_steps=6),
    GradientRound(steps=20, cutoff=0.5, restarts=1, soft_steps=14),
    GradientRound(steps=40, cutoff=0.15, restarts=2, soft_steps=25),
)
SPARSE_CUTOFF = 0.25
SEARCH_ROUNDS = (
    SearchRound(queries=80, cutoff=MAX_RELATIVE_GAP, patch_sides=(0.8, 0.25), from_stripes=True),
    SearchRound(queries=300, cutoff=0.4, patch_sides=(0.4, 0.1)),
    SearchRound(queries=1000, cutoff=0.1, patch_sides=(0.3, 0.06)),
    SearchRound(queries=4000, cutoff=0.04, patch_sides=(0.8, 0.07), from_stripes=True),
    SearchRound(queries=3000, cutoff=0.025, patch_sides=(0.2, 0.04)),
)
WIDENING_WITHOUT_GRADIENTS = 5


def descend_again(state: AttackState, attempt: int) -> None:
    """The boundary attack, then gradient rounds from random starts. The recheck has the even ranks to start from."""
    softness = SOFTNESS[attempt % len(SOFTNESS)]
    attack_from_boundary(state, state.survivors(), 2 * attempt + 1, FROM_BOUNDARY, softness)
    rounds = Rounds(state)
    for round_ in GRADIENT_ROUNDS:
        rounds.run(replace(round_, softness=(softness, softness / 5)))
    if isinstance(state.threat, Sparse):
        rounds.run(replace(SPARSE_EXTENSION, cutoff=SPARSE_CUTOFF))
        rounds.extend()


def search_all(state: AttackState) -> None:
    """Random search. Its cutoffs are wider where it must do the gradients' work, not merely finish it."""
    gradients_fail = not state.model.has_gradients or Finding.CONVERSION_DIFFERS in state.problem.log.findings
    for round_ in SEARCH_ROUNDS:
        cutoff = round_.cutoff * (WIDENING_WITHOUT_GRADIENTS if gradients_fail else 1)
        gradients_fail |= Rounds(state).run_and_broke(replace(round_, cutoff=cutoff), share=0.015)
