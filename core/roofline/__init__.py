"""Counting a phase's work, and judging it against the roofs."""
