"""An operator's work on a whole namespace: migrations, keys, audit, calibration and recovery."""
