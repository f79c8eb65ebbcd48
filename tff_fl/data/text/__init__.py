"""Speeches -> next-word prediction."""
