"""Pure drawings: a snapshot and a size in, lines out."""
