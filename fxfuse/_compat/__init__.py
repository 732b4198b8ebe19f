"""Every private torch and Triton name that fxfuse uses, one module for each area."""
