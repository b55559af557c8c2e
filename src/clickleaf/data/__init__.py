"""Files, frames and dicts in; batches of NumPy arrays out."""
