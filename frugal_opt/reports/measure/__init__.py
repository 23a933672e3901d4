"""Records memory."""
