"""Captures a trace from the running process. Frameworks are reached only through `registry`."""
