"""The check that the identities of a calibration or an evaluation did not train the encoder."""
