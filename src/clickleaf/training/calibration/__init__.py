"""Making a fitted model's probabilities hold: over their range, in each segment, and overall."""
