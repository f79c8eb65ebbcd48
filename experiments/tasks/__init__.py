"""From settings and data to a run: the models, their losses, and what a binary adds to a result."""
