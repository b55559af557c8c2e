"""Noticing that a stream has broken, and that it has healed."""
