"""`Dataset.cache`: rows that are kept, under a fingerprint of all that they depend on."""
