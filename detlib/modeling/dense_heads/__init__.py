"""The heads that score anchors: the region proposal network, and RetinaNet's."""
