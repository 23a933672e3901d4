"""Recognises and patches other libraries."""
