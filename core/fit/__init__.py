"""The estimator behind `fit`: memory, speed and cost on any card."""
