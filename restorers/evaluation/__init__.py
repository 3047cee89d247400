"""Metrics, the published protocols, and what a model costs to run."""
