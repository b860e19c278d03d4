"""All that leans on a private name, a stack frame or a patched function of torch, CPython,
Lightning, Keras or accelerate.

Each use checks what it finds. Where that is not as expected, the loader takes a plainer way and
warns once. No module here imports a framework. `.ci/versions` runs them against other versions.
"""
