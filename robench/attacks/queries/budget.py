"""The threat model of an attacker who sees only scores or labels, and only so many times."""

from dataclasses import dataclass

from robench.attacks.threats import L2, Ball, Linf, Threat
from robench.errors import InputError
from robench.models.classifier import Access
from robench.quantities import positive_count
from robench.results.attack import with_budget

DEFAULT_QUERIES = 2000


@dataclass(frozen=True)
class Budget:
    access: Access
    queries: int
    """For each image, with its share of the checks."""

    def as_arguments(self) -> dict[str, str | int]:
        return {"access": self.access.name.lower(), "queries": self.queries}


@dataclass(frozen=True)
class QueryBall(Ball):
    budget: Budget

    @property
    def key(self) -> str:
        return with_budget(super().key, self.budget.access.name.lower(), self.budget.queries)


class QueryLinf(QueryBall, Linf):
    pass


class QueryL2(QueryBall, L2):
    pass


def parse_budget(access: str | None = None, queries: int | None = None) -> Budget | None:
    """None for a white-box attack."""
    name = "gradients" if access is None else str(access).strip().lower()
    if name not in ("gradients", "scores", "labels"):
        raise InputError(f"--access must be scores, labels or gradients, not {access!r}")
    if name != "gradients":
        return Budget(Access[name.upper()], DEFAULT_QUERIES if queries is None else positive_count(queries, "queries"))
    if queries is not None:
        raise InputError("--queries needs --access scores or --access labels")
    return None


def within_budget(threat: Threat, budget: Budget) -> QueryBall:
    if isinstance(threat, Linf):
        return QueryLinf(threat.eps, budget)
    if isinstance(threat, L2):
        return QueryL2(threat.eps, budget)
    raise InputError(f"--access works under --norm linf or --norm l2, one at a time, and not under {threat.norm}")
