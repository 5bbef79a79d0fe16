"""Judges a function of several ops, by running it with errors of the allowed size."""
