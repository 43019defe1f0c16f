"""Attacks from other packages, and the user's own."""
