"""Sieve's rounds: each gives more effort to fewer lanes, where a lane is an image and one rival class."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from robench.attacks import search
from robench.attacks.descent import cosine_sizes
from robench.attacks.standings import FAR, Race, Standings, Walk

SCOUTING_STEPS = 4
MOMENTUM = 0.5
WIDENING = 1.5
FEWEST_LANES_AT_ONCE = 64


@dataclass(frozen=True)
class Descent:
    """A round of targeted margin descent. A lane enters if at most `band` of its gap remains."""

    steps: int
    band: float
    restarts: int = 0
    """Random starts a lane. With none, it goes on from its best point."""
    soft_steps: int = 0
    precise: bool = False
    softness: tuple[float, float] = (0.5, 0.1)
    """At the first and the last of the soft steps."""


@dataclass(frozen=True)
class Search:
    """A round of gradient-free search, with one lane an image."""

    queries: int
    band: float
    sides: tuple[float, float]
    afresh: bool = False


class Rounds:
    def __init__(self, standings: Standings) -> None:
        self.standings = standings
        self._points: dict[tuple[int, int], Tensor] = {}
        self._values: dict[tuple[int, int], float] = {}
        self._late_gain = torch.zeros_like(standings.clean_gaps)

    def scout(self) -> None:
        """A few untargeted steps, which break most of what will break and rank the rivals of the rest."""
        standings = self.standings
        race = Race(standings, standings.survivors())
        walk = Walk(cosine_sizes(SCOUTING_STEPS, standings.threat.reach), MOMENTUM)
        race.descend(
            race.origin,
            walk,
            lambda scores, rows: standings.goal.cross_entropy(scores, race.images[rows], standardised=True),
        )

    def run(self, round_: Descent | Search) -> None:
        """The band is a guess about the model, so it widens for as long as lanes that barely got in go on to break."""
        standings = self.standings
        remaining, columns = standings.rivals()
        if isinstance(round_, Search):
            remaining = remaining[:, :1]
        done, band = -torch.inf, round_.band
        while True:
            images, places = ((remaining > done) & (remaining <= band)).nonzero().unbind(1)
            self.race(round_, images, columns[images, places])
            broke_from = remaining[images[standings.broken[images]], 0]
            wanted = WIDENING * float(broke_from.max()) if len(broke_from) else 0
            newcomers = images[places == 0]
            if standings.broken[newcomers].sum() > max(1, len(newcomers) / 3):
                # So many that the earlier rounds must have misjudged this model.
                wanted = 2 * WIDENING * band
            if wanted <= band or band >= FAR:
                return
            done, band = band, max(wanted, 1.2 * band)

    def pays(self, round_: Descent | Search, share: float) -> bool:
        """Runs the round, and says whether it broke more than `share` of the survivors."""
        before = len(self.standings.survivors())
        self.run(round_)
        return before - len(self.standings.survivors()) > max(1, share * before)

    def still_gaining(self) -> tuple[Tensor, Tensor]:
        """The lanes that would break if they gained as much again as in their last round."""
        gaps = self.standings.lowest_gaps
        images, columns = ((self._late_gain > gaps.abs()) & ~self.standings.broken[:, None]).nonzero().unbind(1)
        return images, columns

    def race(self, round_: Descent | Search, images: Tensor, columns: Tensor) -> None:
        standings = self.standings
        if isinstance(round_, Descent) and round_.restarts:
            images, columns = images.repeat(round_.restarts), columns.repeat(round_.restarts)
        # Memory is bounded by a multiple of the images' own.
        most = max(2 * len(standings.everyone), FEWEST_LANES_AT_ONCE)
        for some_images, some_columns in zip(images.split(most), columns.split(most), strict=True):
            standing = ~standings.broken[some_images]
            if not standing.any():
                continue
            if isinstance(round_, Descent):
                self._descend(round_, some_images[standing], some_columns[standing])
            else:
                race = Race(standings, some_images[standing])
                start = search.stripes(standings.threat, race.origin) if round_.afresh else standings.best[race.images]
                search.search(race, start, round_.queries, *round_.sides)

    def _descend(self, round_: Descent, images: Tensor, columns: Tensor) -> None:
        standings, threat = self.standings, self.standings.threat
        race = Race(standings, images, columns)
        lanes = list(zip(images.tolist(), columns.tolist(), strict=True))
        before = standings.lowest_gaps[images, columns]
        if round_.restarts:
            start, first_size = threat.sample(race.origin), 2.0
        else:
            start = torch.stack([self._points.get(lane, standings.best[lane[0]]) for lane in lanes])
            first_size = threat.reach
        sizes = cosine_sizes(round_.steps, first_size)
        softness = np.geomspace(*round_.softness, round_.soft_steps).tolist()
        race.descend(start, Walk(sizes, MOMENTUM, round_.precise, softness))
        # Not by the lowest gaps, where a lucky 16-bit score would stand in the way of better points.
        for lane, point, value in zip(lanes, race.points, race.values.tolist(), strict=True):
            if not round_.restarts or value <= self._values.get(lane, value):
                self._points[lane], self._values[lane] = point, value
        if round_.steps >= 10:
            self._late_gain[images, columns] = before - standings.lowest_gaps[images, columns]
