"""Threat models, losses, the step loop, and the attacks built on it."""
