"""Finding gradient masking, and building surrogates that get past it."""
