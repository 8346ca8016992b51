"""Looking at a machine: what it has, whether its GPU agrees with the simulator, and how fast that is."""
