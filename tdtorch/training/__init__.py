"""Data sources, schedules and the loop that feeds an algorithm, eagerly or as a CUDA graph."""
