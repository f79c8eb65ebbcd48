"""Gossip, with its graphs."""
