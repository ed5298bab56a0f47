"""Ring arithmetic behind one protocol, and the parameters that it runs on."""
