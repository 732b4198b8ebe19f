"""ATen nodes to loop IR. A node with no lowering stays an eager call.

An op is added in one place: a formula under `@lowers` in elementwise/, or else code under `@lowering` in the
file for its kind here. One that is made of other ops goes under `@decomposes` in frontend/decompositions/.
"""
