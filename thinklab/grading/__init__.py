"""Graders, and the pool that runs them in the background."""
