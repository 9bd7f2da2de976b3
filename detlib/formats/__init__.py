"""Readers of annotation formats, a file each. All put what they read into `Annotations`."""
