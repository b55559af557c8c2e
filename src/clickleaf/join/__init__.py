"""Labelling impressions from their clicks, in files and in streams."""
