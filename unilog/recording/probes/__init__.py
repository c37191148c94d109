"""Things that produce values on a schedule: histograms of a model, traces and learning rates."""
