"""Teach the model everyday photographs: pseudo-labels, the hand detector, the verifier, and calibration."""
