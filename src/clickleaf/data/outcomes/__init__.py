"""Outcomes that come late: how late, and what a log that was cut can say of them."""
