"""Tables of measurements -> windows for forecasting."""
