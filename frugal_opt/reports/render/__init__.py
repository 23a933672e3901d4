"""Writes text and HTML."""
