"""From a `log` call to numbers on the host: snapshots, their queue and the thread that empties it."""
