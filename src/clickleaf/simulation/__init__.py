"""Simulated traffic, whose true click probabilities are known."""
