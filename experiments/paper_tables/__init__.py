"""The tables of the bicyclic and SMMHE papers, with our figures beside theirs."""
