"""Attention over contiguous and paged caches. `docs/attention.md` describes the kernels and their arguments."""
