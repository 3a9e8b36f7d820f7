"""From a folder of labelled images, in any of the usual layouts, to checked data sets."""
