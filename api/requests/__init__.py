"""What each command takes. A field is both a keyword of the library and a flag of the command line."""
