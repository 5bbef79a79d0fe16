"""From a result and its expectation to a verdict and a likely cause."""
