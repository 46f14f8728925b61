"""Runs any layer's `message` on stand-ins for its gathered rows, and reduces them on a kernel."""
