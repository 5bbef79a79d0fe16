"""Checks a function of several ops, by running it with errors of the allowed size.

`reading` traces the function, and `machine` runs its ops in f64. `simulation` adds errors from `noise` to those runs.
`trial` turns their spread into a verdict, and `blame` looks for the op at fault.
"""
