"""Turns Python's values into native ones, and back."""
