"""The kinds of experiment: their settings, and the code that computes their rows."""
