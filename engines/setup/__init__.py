"""Checking what this machine can run, and installing it."""
