"""Convert a module's own layers to float16: record a run, plan new weights and epsilons, and write them."""
