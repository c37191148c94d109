"""The flight recorder of ``spikes=``: it keeps the last steps' details, and writes them when something happens."""
