"""A small reader for each server's response, and for each evaluation tool's log."""
