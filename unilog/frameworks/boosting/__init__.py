"""What the adapters of XGBoost and LightGBM share."""
