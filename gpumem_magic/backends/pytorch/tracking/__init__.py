"""Hooks that attribute allocations to layers, phases and categories, on a GPU or for an estimate."""
