"""Scores of a model on a log."""
