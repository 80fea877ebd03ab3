"""Validation, seeding, files and process state, shared by every layer."""
