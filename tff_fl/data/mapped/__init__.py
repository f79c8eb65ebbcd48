"""Folders of .npy arrays, whose examples stay on disk until they are used."""
