"""A run's settings, resolved once before its first update. `resolve.py` makes the `RunPlan`."""
