"""Finite problems with exact answers, and streams of their transitions."""
