"""A family of published networks: how to build one, and how its authors' checkpoints name its layers."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import nn

from robench.models.checkpoints import State

# Second names for the first layers (Andriushchenko), pruning scores (Diffenderfer), MeanSparse's calibration
# settings, and the constant tables that Swin used to save.
_UNUSED = re.compile(
    r"(?<![^.])(model_preact_hl\d\.|(scores|flag_update_statistics|batch_num|momentum|epsilon"
    r"|relative_position_index|attn_mask)$)"
)


@dataclass(frozen=True)
class Family:
    build: Callable[..., nn.Module]
    """Takes the number of classes, and then the arguments in the table."""
    renames: dict[str, str] = field(default_factory=dict)
    """From whole dotted parts of the authors' keys to ours. A checkpoint with our keys must come through unchanged."""
    only_with: str = ""
    """A part of a key that only the authors' checkpoints have, if `renames` would otherwise change ours."""

    def converted(self, state: State) -> State:
        state = {key: value for key, value in state.items() if not _UNUSED.search(key)}
        if self.renames and any(self.only_with in key for key in state):
            parts = re.compile(rf"(?<![^.])({'|'.join(map(re.escape, self.renames))})(?![^.])")
            state = {parts.sub(lambda part: self.renames[part[0]], key): value for key, value in state.items()}
        # Some heads were saved as 1×1 convolutions.
        return {key: value.flatten(1) if _is_conv_head(key, value.shape) else value for key, value in state.items()}


def _is_conv_head(key: str, shape: tuple[int, ...]) -> bool:
    return f".{key}".endswith(".fc.weight") and shape[2:] == (1, 1)
