"""A model made of fnet's combinators, rebuilt from another library's own layers with the same weights."""
