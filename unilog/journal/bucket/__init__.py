"""A run at an address: how it lies there (`layout`), and how it gets there and back (`push`, `fetch`, `listing`)."""
