"""The builders, a file each, and `assembly`, which makes a round from their arguments."""
