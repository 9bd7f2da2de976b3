"""Readers of annotation formats. Each returns COCO's form, which `Annotations` checks."""
