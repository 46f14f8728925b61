"""Settings, their presets, and the models that they describe."""
