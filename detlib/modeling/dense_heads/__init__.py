"""The heads that work on whole maps: the proposal network, RetinaNet's, and the semantic one."""
