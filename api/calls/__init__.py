"""A function for each command: a request in, a result out. Nothing here prints."""
