"""One command that proves detlib on a GPU: `make gpu-check`."""
