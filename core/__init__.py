"""Pure logic: no I/O and no heavy import."""
