"""robench says how robust an image classifier really is."""

from typing import TYPE_CHECKING, Any

from robench import progress as progress
from robench.errors import InputError as InputError
from robench.extras import import_quickly

__version__ = "0.1.0"

if TYPE_CHECKING:
    from robench.api.add_model import add_model as add_model
    from robench.api.attack import attack as attack
    from robench.api.corruptions import corruptions as corruptions
    from robench.api.detect import apply_detector as apply_detector
    from robench.api.detect import detect as detect
    from robench.api.explain import explain as explain
    from robench.api.leaderboard import leaderboard as leaderboard
    from robench.api.models import list_models as list_models
    from robench.api.models import remove_model as remove_model
    from robench.api.models import show_model as show_model
    from robench.api.spectrum import spectrum as spectrum
    from robench.api.train import train as train
    from robench.api.transfer import transfer_matrix as transfer_matrix
    from robench.render.views import format_results as format_results
    from robench.suites.run import run as run

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "attack": "robench.api.attack",
    "corruptions": "robench.api.corruptions",
    "run": "robench.suites.run",
    "train": "robench.api.train",
    "transfer_matrix": "robench.api.transfer",
    "detect": "robench.api.detect",
    "apply_detector": "robench.api.detect",
    "spectrum": "robench.api.spectrum",
    "explain": "robench.api.explain",
    "leaderboard": "robench.api.leaderboard",
    "format_results": "robench.render.views",
    "add_model": "robench.api.add_model",
    "list_models": "robench.api.models",
    "show_model": "robench.api.models",
    "remove_model": "robench.api.models",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'robench' has no attribute {name!r}")
    return getattr(import_quickly(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted([*_HOMES, "InputError", "progress", "__version__"])
