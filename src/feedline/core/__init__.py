"""What every package shares: specs, errors, checks of arguments, files, threads and the machine's limits."""
