"""From Arrow columns and text to numbers, times, labels and keys."""
