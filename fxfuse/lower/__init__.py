"""ATen nodes to loop IR. A node with no lowering stays an eager call."""
