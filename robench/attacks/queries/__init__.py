"""Attacks that see only scores or labels."""
