"""Readers for PyTorch memory snapshots."""
