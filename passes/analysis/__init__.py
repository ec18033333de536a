"""Works out sizes, lifetimes and memory without running anything at full size."""
