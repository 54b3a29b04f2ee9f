"""Float16 in a module's own layers: watch it run, plan its weights and epsilons, and write those."""
