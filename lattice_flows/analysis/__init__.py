"""Estimates and their errors, from arrays."""
