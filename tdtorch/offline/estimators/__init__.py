"""Estimators of a policy's value from logs. Each returns an `intervals.Estimate`."""
