"""Other trackers' runs become run folders: a reader for each source gives items, which are written as journal lines."""
