"""The built-in model cards and their weights."""
