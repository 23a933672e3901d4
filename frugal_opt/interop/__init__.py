"""Serves other libraries."""
