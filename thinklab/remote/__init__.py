"""A client for inference servers: sweeps on them, and audits of their budgets."""
