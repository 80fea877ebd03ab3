"""Studies: presets, their runner, and the tables and figures of a run directory."""
