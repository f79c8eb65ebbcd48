"""Reads what runs have written and compares them, without TensorFlow."""
