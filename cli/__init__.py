"""Arguments, plain and JSON output, and the wiring of the other packages."""
