"""A parsed log, kept for many passes: partitions, spilling and ordering."""
