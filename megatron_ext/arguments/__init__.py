"""The command line: parsing, rank discovery, rules, and where each value came from."""
