"""The pages that a key opens. Each gives all of its rows, and the layout scrolls them."""
