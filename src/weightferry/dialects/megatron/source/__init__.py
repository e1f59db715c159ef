"""Which model a saved run computed, given its fork, release and base. Start at `run_settings`."""
