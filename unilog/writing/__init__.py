"""From calls and events to the journal's lines."""
