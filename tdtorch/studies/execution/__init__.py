"""Cutting jobs into shards, and running those here or on Slurm."""
