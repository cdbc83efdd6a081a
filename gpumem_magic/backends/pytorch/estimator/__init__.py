"""Estimates GPU memory on the CPU, by rewriting its allocations to those of a GPU with compute capability 8.x."""
