"""Dynamo's graph to ATen graphs: rewriting, tracing, decomposing and partitioning."""
