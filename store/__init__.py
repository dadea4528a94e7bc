"""What is kept on disk: recordings, results, settings, calibration and device lists."""
