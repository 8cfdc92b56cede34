"""Teach the models everyday photographs: pseudo-labels, hands, held things, and calibration."""
