"""Real CNNs, converted with no option but their calibration."""
