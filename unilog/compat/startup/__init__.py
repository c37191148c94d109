"""The folder that ``unilog run`` puts on Python's path."""
