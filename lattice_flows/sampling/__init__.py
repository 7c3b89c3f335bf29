"""Proposals and the independence Metropolis chain."""
