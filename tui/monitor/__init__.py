"""The monitor: every GPU by itself, and who runs on it."""
