"""Finds the variables that keep device memory alive, without running any of the user's code."""
