"""Images, and the labels of the usual tools, as checked data sets."""
