"""The TensorFlow backend. Its modules are imported only after the user's code has imported TensorFlow."""
