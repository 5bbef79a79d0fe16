"""The lowest layer of the package: storage, dtypes, errors, the C binding, routines and weight formats."""
