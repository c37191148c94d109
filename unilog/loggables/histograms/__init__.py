"""The Histogram kind, and the counting of values into bins."""
