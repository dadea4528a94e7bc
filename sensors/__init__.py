"""What reads hardware."""
