"""Comparing two programs, whatever their registers and labels are called."""
