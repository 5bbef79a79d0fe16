"""The rules that say what each op's result should be, and how far a device may be from that.

A rule maps a call's `Arguments` to an `Expectation` for each result. Start with `arithmetic.py`, which defines the
symbols of the error formulas. In those formulas `b` is a `Budget`.
"""
