"""Runtimes on which kernels and models are timed."""
