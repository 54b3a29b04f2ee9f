"""Dataflow analyses over the graph, and the solver that they share."""
