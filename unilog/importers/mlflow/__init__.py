"""Reads MLflow's runs. `runs` is the entry; `stores` opens a server, database or folder, and `files` its artifacts."""
