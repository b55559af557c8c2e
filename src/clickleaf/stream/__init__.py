"""The live loop: guard the joined rows, learn from them, and publish the model."""
