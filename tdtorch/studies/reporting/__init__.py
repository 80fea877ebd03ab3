"""Tables, findings, figures and videos of a run directory."""
