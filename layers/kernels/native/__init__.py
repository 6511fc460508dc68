"""The native engine: vector code that Python writes, llvmlite compiles and XLA calls. See docs/architecture.md."""
