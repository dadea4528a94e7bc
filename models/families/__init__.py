"""The counting rules of each family of models."""
