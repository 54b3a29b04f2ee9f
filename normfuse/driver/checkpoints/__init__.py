"""Convert the weights of a module, or of a transformers or diffusers checkpoint, to a 16-bit type."""
