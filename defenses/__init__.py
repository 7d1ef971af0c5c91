"""Gates, which read activations, and interventions, which write them."""
