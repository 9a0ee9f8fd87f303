"""Estimates from a run's samples: intervals, paired differences and the recommended budget."""
