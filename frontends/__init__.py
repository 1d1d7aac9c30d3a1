"""Model formats and the runtimes that time them."""
