"""Lifting PTX into builder code: the way back from what another compiler made to a kernel function."""
