"""Positions of records."""

from unilog.journal.curves.records import RECORDS_PER_LINE as RECORDS_PER_LINE
