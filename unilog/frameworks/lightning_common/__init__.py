"""What the adapters of Lightning's two import namespaces and of Fabric share. ``callback.py`` translates the hooks."""
