"""From a log to a model. `pipeline.py` reads as the whole of it."""
