"""What a run records unasked: system metrics, its environment, the diff, the output and stalls."""
