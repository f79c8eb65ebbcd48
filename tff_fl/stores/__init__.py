"""Keeps what clients hold between rounds, in memory or on disk."""
