"""Helpers that emit through the builder: addresses from layouts, vectors of floats, reductions."""
