"""What the registry says about an entry."""

from robench.registry import Card


class Registered(Card):
    """A card, and the state of its entry."""

    source: str
    """user, built (a zoo entry trained on first use) or zoo."""
    status: str
    """ready, trains on first use, or no weights."""
    weights: str | None
    """The path of the weights file."""
