"""The PyTorch backend. It is imported only after the user's code has imported torch."""
