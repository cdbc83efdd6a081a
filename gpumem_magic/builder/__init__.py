"""Builds a trace from allocator events and the spans that a framework's hooks report."""
