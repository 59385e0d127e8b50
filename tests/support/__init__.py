"""What tests and benchmarks share: real jobs, test hosts and simulated runs."""
