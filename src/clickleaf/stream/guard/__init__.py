"""Telling broken plumbing from a changed world, and deciding how each row is learned."""
