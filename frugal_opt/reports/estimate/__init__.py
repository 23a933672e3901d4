"""Computes memory."""
