"""Kernels for the native engine."""
