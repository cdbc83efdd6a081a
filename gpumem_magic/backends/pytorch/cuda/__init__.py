"""Reads the CUDA allocator: its memory history, its counters and the device properties."""
