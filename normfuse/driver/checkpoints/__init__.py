"""A model whose own weights are float16: a module, or a checkpoint of transformers or diffusers."""
