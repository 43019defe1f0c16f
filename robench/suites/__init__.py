"""Suites: YAML files of evaluations and the gates that they must pass."""
