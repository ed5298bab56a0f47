"""Every headline workload beside its peers, in one run."""
