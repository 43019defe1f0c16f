"""Studies: YAML files that train models, measure them, and compare the results with a paper's."""
