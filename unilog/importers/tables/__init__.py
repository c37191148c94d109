"""Reads logs that are tables of numbers. `runs` is the entry for those in `csv_file`s; the others have their own."""
