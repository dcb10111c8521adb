"""Grow trees from histograms: split finding, bin refinement and class weight scaling."""
