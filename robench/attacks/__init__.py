"""Threat models, the step loop, the attacks built on it, and the judge."""
