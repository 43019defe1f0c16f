"""Runs one side of a comparison in its own process: `side.py SIDE FUNCTION OPTIONS`. Its input and output are JSON."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

WITHOUT_TORCH = ("list_models", "leaderboard")


class Stopwatch:
    """Adds up the time spent in forward and backward passes. On a GPU it measures only the kernel launches."""

    def __init__(self) -> None:
        self.seconds, self._running = 0.0, False

    def watch_passes(self) -> None:
        import torch

        for owner, name in ((torch.nn.Module, "__call__"), (torch.autograd, "grad"), (torch.autograd, "backward")):
            setattr(owner, name, self._timing(getattr(owner, name)))

    def _timing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **keywords: Any) -> Any:
            if self._running:
                return function(*arguments, **keywords)
            self._running, started = True, time.perf_counter()
            try:
                return function(*arguments, **keywords)
            finally:
                self._running = False
                self.seconds += time.perf_counter() - started

        return timed


def with_robench(function: str, options: dict[str, Any], separately: bool) -> dict[str, Any]:
    import robench

    call, stopwatch = getattr(robench, function), Stopwatch()
    if function not in WITHOUT_TORCH:
        stopwatch.watch_passes()
    if separately:
        result = [row for eps in options["eps"].split(",") for row in call(**options | {"eps": eps})]
    else:
        result = call(**options)
    return {"in_model": stopwatch.seconds} | outcome(function, result)


def outcome(function: str, result: Any) -> dict[str, Any]:
    """The same summary that peers.py reports, to show that both sides did the same job."""
    if function in ("attack", "run"):
        from robench.results.attack import unpack_bits

        rows = result if function == "attack" else result.results
        return {
            "outcome": [row.robust_correct for row in rows],
            "robust": unpack_bits(rows[-1].robust_bits, rows[-1].samples).tolist(),
            "passes": [sum(row.forward_passes for row in rows), sum(row.backward_passes for row in rows)],
            "attack_seconds": sum(row.seconds for row in rows),
            "median_distance": rows[-1].median_distance,
            "verdict": rows[-1].verdict,
        }
    if function in ("train", "add_model"):
        return {"outcome": [result.clean_accuracy]}
    if function == "explain":
        return {"outcome": [sum(row.correct for row in result)]}
    field = {"transfer_matrix": "robust_correct", "detect": "auroc", "spectrum": "attacked_pc_id"}.get(function)
    return {"outcome": [getattr(row, field) for row in result] if field else [len(result)]}


def main() -> None:
    side, function, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
    if side in ("API", "one at a time"):
        report = with_robench(function, options, separately=side != "API")
    elif function in WITHOUT_TORCH:
        import plain_listings

        report = getattr(plain_listings, function)()
    else:
        import peers

        report = getattr(peers, function)(peers.Job(side, **options))
    print(json.dumps(report))


if __name__ == "__main__":
    main()
