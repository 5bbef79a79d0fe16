"""What every layer stands on: storage, dtypes, errors, the binding, routines and weight formats."""
