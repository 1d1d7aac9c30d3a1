"""Capturing and patching torch modules."""
