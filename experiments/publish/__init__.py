"""Keeps the results page. It works in a checkout of the repository, and is not installed."""
