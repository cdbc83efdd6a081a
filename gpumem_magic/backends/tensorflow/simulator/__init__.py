"""Simulates a Keras step from its traced graph or from the buffer assignment of XLA, without running it."""
