"""What the journal's lines add up to: steps, totals, best values and windows."""
