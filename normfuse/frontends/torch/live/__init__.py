"""Live modules: a copy of the user's model whose calls run as rewritten graphs, guarded by TorchDynamo."""
