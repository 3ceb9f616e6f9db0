"""Images with objects, as labelling tools and public datasets write them."""
