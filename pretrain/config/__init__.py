"""Typed settings, their validation, and the shipped recipes."""
