"""Runs training and inference steps on a copy of the user's model whose tensors have no data."""
