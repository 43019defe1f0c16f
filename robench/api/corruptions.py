"""`robench.corruptions`: how much of a model's accuracy is left under the common corruptions."""

from collections.abc import Sequence
from typing import Unpack

from robench.attacks.corruptions import parse_corruptions
from robench.data.corruptions.names import Severities
from robench.evaluation.config import EvalConfig, Models, RunOptions, take, take_models
from robench.evaluation.corruptions import corruption_task, evaluate_corruptions
from robench.execution.executor import ExecutionOptions, Executor
from robench.loading.names import distinctly_named
from robench.results.attack import with_means
from robench.results.corruption_rows import CorruptionResult, corruption_rows
from robench.results.corruptions import CORRUPTIONS


def corruptions(
    model: Models = None,
    *,
    corruption: str | Sequence[str] | None = None,
    severity: Severities = None,
    **options: Unpack[RunOptions],
) -> list[CorruptionResult]:
    """Returns a record for each model, corruption and severity. Each also has the model's mean.

    A folder in the layout of CIFAR-10-C, CIFAR-100-C or ImageNet-C is read, and any other images are corrupted here.
    Arguments have the names and meanings of the options of `robench corruptions`.
    """
    loading = {key: value for key, value in options.items() if value is not None}
    config = EvalConfig([parse_corruptions(corruption, severity)], [], **take(loading, ("batch_size", "seed")))
    executor = Executor(**take(loading, ExecutionOptions.__annotations__))
    models = take_models(model, loading)
    with executor:
        loading |= {"norm": CORRUPTIONS, "batch_size": config.batch_size}
        loaded = distinctly_named([one.load(executor.device, loading) for one in models])
        tasks = [corruption_task(one, config) for one in loaded]
        means = with_means([mean for task in tasks for mean in evaluate_corruptions(task, executor)])
    return [row for mean in means for row in corruption_rows(mean)]
