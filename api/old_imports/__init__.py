"""Keeps the names of release d2e1281 importable. Nothing else in the package knows of them."""
