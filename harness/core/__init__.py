"""Cases, their configuration and results, and the runner. Nothing here imports pytest machinery."""
