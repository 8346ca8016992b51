"""The casts: one kernel each way for every scheme. `docs/kernels.md` tells how they work."""
