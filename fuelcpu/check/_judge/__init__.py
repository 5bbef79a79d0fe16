"""Compares a device's result with its `Expectation`, gives a verdict, and looks for the cause of a failure."""
