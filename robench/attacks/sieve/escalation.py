"""What every survivor gets once the pruning, or the gradient that it rests on, is known to be wrong."""

from dataclasses import replace

from robench.attacks.sieve.boundary import attack_from_boundary
from robench.attacks.sieve.rounds import Descent, Rounds, Search
from robench.attacks.state import FAR, AttackState

FROM_BOUNDARY = ((1, 20), (1 / 2, 50), (1 / 8, 100))
SOFTNESS = (2.0, 0.3, 1.0)
"""Of one attempt after another. Models differ in which suits them."""
DESCENTS = (
    Descent(steps=6, band=1.5, restarts=1, soft_steps=6),
    Descent(steps=20, band=0.5, restarts=1, soft_steps=14),
    Descent(steps=40, band=0.15, restarts=2, soft_steps=25),
)
SEARCHES = (
    Search(queries=80, band=FAR, sides=(0.8, 0.25), afresh=True),
    Search(queries=300, band=0.4, sides=(0.4, 0.1)),
    Search(queries=1000, band=0.1, sides=(0.3, 0.06)),
    Search(queries=4000, band=0.04, sides=(0.8, 0.07), afresh=True),
    Search(queries=3000, band=0.025, sides=(0.2, 0.04)),
)
WIDER_ALONE = 5


def descend_again(state: AttackState, attempt: int) -> None:
    """Starts from other points than the recheck's, which takes the even ranks."""
    softness = SOFTNESS[attempt % len(SOFTNESS)]
    attack_from_boundary(state, state.survivors(), 2 * attempt + 1, FROM_BOUNDARY, softness)
    rounds = Rounds(state)
    for descent in DESCENTS:
        rounds.run(replace(descent, softness=(softness, softness / 5)))


def search_all(state: AttackState) -> None:
    """Bands are wider where the search has to do the gradients' work, not merely finish it."""
    alone = not state.model.has_gradients
    for search in SEARCHES:
        alone |= Rounds(state).pays(replace(search, band=search.band * (WIDER_ALONE if alone else 1)), 0.015)
