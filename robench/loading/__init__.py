"""From what a user names to a checked model and its images."""
