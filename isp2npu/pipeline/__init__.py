"""The pass interface, pass scheduling, calibration data and the export of the compiled model."""
