"""Sweeps: the plan, the tree of one trunk and its forks, the runner, and the run folder."""
