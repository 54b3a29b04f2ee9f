"""The intermediate representation: the graph, its ops and shapes, its text form and its checker."""
