"""What each command returns. An attribute is named after its JSON key."""
