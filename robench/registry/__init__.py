"""Model cards and weights."""

from robench.registry.card import Card as Card
