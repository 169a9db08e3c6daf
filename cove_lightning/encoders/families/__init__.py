"""One module for each library of models, and the choice among them."""
