"""Grow or import boosted trees, and send rows to their leaves."""
