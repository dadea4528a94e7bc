"""Searching for the fastest settings: what to try, how to judge it, and how to write it down."""
