"""What the harness, the tuner and max-autotune time and check calls with. It is no public API."""
