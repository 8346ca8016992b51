"""Runs PTX text on the CPU, with every thread of a batch of blocks as one lane of a NumPy array."""
