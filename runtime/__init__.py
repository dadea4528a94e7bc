"""Driving workers, the sensors and a fold: what the dashboard, `run`, `race` and `bench` all run on."""
