"""Diagnosing a machine: what it has, whether its GPU agrees with the simulator, and how fast kernels run."""
