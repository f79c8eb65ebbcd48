"""Measures trained models on clients: their metrics, their widths, and BatchNorm's statistics."""
