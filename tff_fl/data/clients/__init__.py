"""Examples -> clients: what every reader shares, from labels to the split, sampling and batches."""
