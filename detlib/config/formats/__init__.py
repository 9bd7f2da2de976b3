"""Readers of annotation formats, which all return COCO's form.

They live here because the resolver takes the classes from them.
"""
