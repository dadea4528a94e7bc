"""Proves the GPU path on a real card. Run it with `make gpu-check`."""
