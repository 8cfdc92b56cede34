"""Write a network as a bundle of ONNX graphs, and rewrite those graphs to run faster.

New weights are never stored. A graph computes them from the bundle's weights file with nodes that ONNX Runtime folds
into constants when it loads the graph, so a bundle holds each weight once, whatever precisions it offers.
"""
