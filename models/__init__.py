"""What a model is: finding it, fetching it, reading its headers, converting it."""
