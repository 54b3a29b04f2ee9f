"""normfuse and its peers on the models of the zoo."""
