"""Connecting, failing, closing, and changing members."""
