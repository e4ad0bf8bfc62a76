"""Synthetic traffic for the probe monitor, fed to it in process. Nothing is sent anywhere."""
