"""Sieve, the default attack."""
