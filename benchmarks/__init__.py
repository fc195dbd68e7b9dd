"""`python -m benchmarks`: RefineCap against its fastest baselines, on synthetic workloads."""
