"""The correctness suites again. Each test that takes the `device` fixture runs here, on CUDA."""
