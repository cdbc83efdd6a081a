"""Readers for TensorFlow profiles (XPlane), and the models of BFC and XLA memory that they need."""
