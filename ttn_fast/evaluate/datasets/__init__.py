"""The labelled data sets, each read as it is distributed."""
