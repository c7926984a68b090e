"""Speed, memory and coverage. Run each as `python -m benchmarks.NAME`, on a quiet machine."""
