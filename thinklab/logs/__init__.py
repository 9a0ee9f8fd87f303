"""Outputs that were generated elsewhere: reading them, and using them as trunks."""
