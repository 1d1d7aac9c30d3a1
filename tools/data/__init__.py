"""Reads samples from files as users have them."""
