"""The HTTP service: scoring, ranking, logging events and swapping models."""
