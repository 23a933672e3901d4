"""Takes a step."""
