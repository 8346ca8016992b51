"""Devices, their arrays and checked launches, the same on a GPU and on the simulator."""
