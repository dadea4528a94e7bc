"""Folds of events into the snapshots that every view reads."""
