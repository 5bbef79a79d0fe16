"""Searches for inputs on which a kernel fails."""
