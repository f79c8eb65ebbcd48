"""Readers of image sets: the built-in ones, IDX files, LEAF's JSON and .npz archives."""
