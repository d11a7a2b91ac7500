"""`wtk compare --ray`: the same comparison on each GPU type of a Ray cluster."""
