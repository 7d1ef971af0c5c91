"""From a corpus and a model to a calibrated bundle."""
