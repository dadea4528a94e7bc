"""The sentences and table cells that the screens and the plain reports share."""
