"""Studies: suites that train their own models, and set what they measure beside a paper's figures."""
