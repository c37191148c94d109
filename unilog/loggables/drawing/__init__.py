"""Draws results with Pillow alone, for the trackers and readers that show only pictures."""
