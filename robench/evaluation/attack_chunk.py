"""One attack on one chunk of images at every ε, keeping each image's worst example."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robench.attacks.base import Attack, AttackLog, Problem, QueryLog
from robench.attacks.findings import Finding
from robench.attacks.model import AttackModel
from robench.attacks.threats import Linf, Threat
from robench.evaluation import gallery, judge
from robench.evaluation.saving import round_examples
from robench.execution.chunk import Chunk, Columns, Cost, PerImageResults, spent
from robench.progress import Advance, shares_of


@dataclass(frozen=True)
class AttackChunk(Chunk):
    attack: Attack
    threats: Sequence[Threat]
    """By rising ε."""
    nested: bool = False
    """Go from the largest ε down, and take an image that is robust at one ε to be robust at the smaller ones."""
    rechecks: int = 0
    known: frozenset[Finding] = frozenset()
    """What other chunks found out about the model."""
    keep_examples: bool = False
    """Adds the columns `example` and `example_correct` at the largest ε."""
    beyond_eps: bool = False
    """Those examples include the smallest perturbations that are larger than ε."""
    eight_bits: bool = False
    gallery_size: int = 0
    queries: int = 0
    """How many a query attack may spend on each image."""

    def evaluate(self, models: Sequence[AttackModel], x_clean: Tensor, advance: Advance) -> PerImageResults:
        sweep = _Sweep(self, models[0], x_clean, advance)
        if sweep.run():
            sweep.run()  # for the radii that came before the escalation
        if self.keep_examples:
            sweep.finish_examples()
        return sweep.results

    def without_attack(self) -> Chunk:
        return replace(self, threats=[Linf(0)], keep_examples=False)


class _Sweep:
    def __init__(self, chunk: AttackChunk, model: AttackModel, x_clean: Tensor, advance: Advance) -> None:
        self.chunk, self.model, self.advance = chunk, model, advance
        self._meter = spent([model])
        criterion = chunk.criterion.to(model.device)
        log = AttackLog(model.diagnostics.findings | chunk.known, chunk.rechecks)
        log.queries = QueryLog(chunk.queries, chunk.answers)
        outputs = judge.outputs(model, x_clean)
        # To reject a clean image is to get it wrong.
        clean = judge.score_outputs(outputs, replace(criterion, reject=None), log.findings)
        self.problem = Problem(model, chunk.threats[-1], x_clean, criterion, outputs[0], log)
        zeros = dict.fromkeys(
            ("distance", "pixel_distance", "rechecked", *chunk.attack.columns), torch.zeros_like(clean["correct"])
        )
        attacked = [{name: values.clone() for name, values in (clean | zeros).items()} for _ in chunk.threats]
        if chunk.keep_examples:
            attacked[-1]["example"] = x_clean.clone()
        self.results = PerImageResults(clean, attacked, [Cost()] * len(attacked), log.findings, [{} for _ in attacked])
        self._charge(0)

    def run(self) -> bool:
        """Attacks at every ε, and says whether the attack escalated only after the first."""
        criterion, results = self.problem.criterion, self.results
        # An image that is wrong already, or is of the target class, has nothing to break.
        wanted = results.clean["correct"] > 0
        if criterion.targets is not None:
            wanted &= criterion.targets != criterion.labels
        if self.chunk.attack.minimises:
            self._minimise(wanted)
            return False
        escalated = []
        for index in sorted(range(len(results.attacked)), reverse=self.chunk.nested):
            with shares_of(len(wanted) / len(results.attacked), self.advance) as advance:
                if wanted.any() and self.chunk.threats[index].eps > 0:
                    self._attack(index, wanted.nonzero()[:, 0], advance)
            self._charge(index)
            escalated.append(Finding.ESCALATED in results.findings)
            # Going down, only what broke can break again. Going up, only what did not needs another try.
            success = results.attacked[index]["success"]
            wanted &= success > 0 if self.chunk.nested else success < 1
        return escalated[-1] and not escalated[0]

    def _attack(self, index: int, images: Tensor, advance: Advance) -> None:
        found = self._judged(self.chunk.threats[index], self.chunk.threats[index], images, advance)
        # An example is one at every larger ε too, which is why the curve never rises.
        self._keep(range(index, len(self.chunk.threats)), images, found)
        if (rechecked := self.problem.log.rechecked) is not None:
            self.results.attacked[index]["rechecked"][images[rechecked]] = 1

    def _minimise(self, wanted: Tensor) -> None:
        """One search serves every ε. Adds each image's `radius`, and the prediction on that `nearest` example."""
        threats, x_clean, clean = self.chunk.threats, self.problem.x_clean, self.results.clean
        radius, nearest = torch.full_like(clean["correct"], torch.inf), clean["prediction"].clone()
        with shares_of(len(wanted), self.advance) as advance:
            if len(images := wanted.nonzero()[:, 0]):
                everything = replace(threats[-1], eps=threats[-1].diameter(x_clean))
                found = self._judged(everything, threats[-1], images, advance)
                radius[images] = found["distance"].masked_fill(found["success"] <= 0.5, torch.inf)
                nearest[images] = found["prediction"]
                for at, threat in enumerate(threats):
                    if (within := found["distance"] <= threat.eps).any():
                        self._keep([at], images[within], {name: values[within] for name, values in found.items()})
                if (rechecked := self.problem.log.rechecked) is not None:
                    for kept in self.results.attacked:
                        kept["rechecked"][images[rechecked]] = 1
                if self.chunk.beyond_eps:
                    self.results.attacked[-1]["example"][images] = found["example"]
        for kept in self.results.attacked:
            kept |= {"radius": radius, "nearest": nearest}
        self._charge(0)

    def _judged(self, threat: Threat, checked: Threat, images: Tensor, advance: Advance) -> Columns:
        """The attack's examples within `threat`, and the judge's results. The model is checked within `checked`."""
        model, log = self.model, self.problem.log
        problem = replace(self.problem, threat=threat, advance=advance).subset(images)
        log.findings |= model.findings_around(problem.x_clean, checked)
        x = judge.admit(threat, self.chunk.attack.run(problem), problem.x_clean, log.findings)
        log.findings |= model.findings_on(x)
        found = judge.score(model, x, problem.criterion, log.findings) | judge.distances(threat, x, problem.x_clean)
        return found | log.columns | {"example": x}

    def _keep(self, indices: Iterable[int], images: Tensor, found: Columns) -> None:
        rows, size, galleries = self.chunk.rows[images.cpu()], self.chunk.gallery_size, self.results.galleries
        shown = gallery.pick(rows, found["example"], self.problem.x_clean[images], found["correct"] <= 0.5, size)
        for at in indices:
            kept = self.results.attacked[at]
            # A failed attack is no worse than the clean image, and is still the example to keep.
            taken = judge.keep_worse(kept, images, found, on_a_tie=found["distance"] >= kept["distance"][images])
            galleries[at] = gallery.updated(galleries[at], rows[taken.cpu()], shown, size)

    def finish_examples(self) -> None:
        widest = self.results.attacked[-1]
        widest["example_correct"] = widest["correct"]
        if self.chunk.eight_bits:
            rounded = round_examples(self.problem, widest["example"], widest["success"])
            widest["example"], widest["example_correct"] = rounded
            self._charge(-1)

    def _charge(self, index: int) -> None:
        """Adds everything spent since the last call to the cost of that ε."""
        before, self._meter = self._meter, spent([self.model])
        self.results.costs[index] += self._meter - before
