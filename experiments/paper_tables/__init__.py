"""The tables of the bicyclic and SMMHE papers, with our figures beside theirs: `python -m experiments.paper_tables`."""
