"""One file for each architecture, and beside it the layout of its safetensors."""
