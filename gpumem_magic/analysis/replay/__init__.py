"""Replay a recording through an allocator model: on another GPU, with other settings or at another batch size."""
