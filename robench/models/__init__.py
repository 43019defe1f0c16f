"""Architectures and foreign checkpoints."""
