"""CSV files and frames -> columns of numbers, dates and labels."""
